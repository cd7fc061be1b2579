import re
import signal

from tests.support.running import (
    bench,
    finish,
    in_process,
    read_rows,
    run,
    started,
    wait_until,
)


def test_an_interrupted_campaign_resumes_and_ends_with_intervals(tmp_path):
    path = tmp_path / "r.csv"
    command = f"python -m allreduce_bench -np 2,3 --repeats 6 --backend mpi --sizes 1K --csv {path}"
    with started(command) as process:
        wait_until(lambda: len(read_rows(path)) >= 4)
        process.send_signal(signal.SIGINT)
        assert finish(process).code == 130
    finished = run(command).ok()
    done = int(re.search(r"Resuming: (\d+) of 12", finished.err)[1])
    assert done >= 3
    assert finished.out.count("# Launch ") == 12 - done
    for ranks in (2, 3):
        assert re.search(rf"mpi np={ranks} +1 KiB +6 +\S+ +\S+ to \S+", finished.out), finished
    assert sorted(file.name for file in tmp_path.iterdir()) == ["r.csv", "r.csv.meta.jsonl"]
    assert "No regression" in in_process("compare", path, path).ok().out


def test_a_failed_launch_does_not_end_the_campaign():
    finished = bench("-np 3,2 --backend tests.support.backends:FailsOnThreeRanks --sizes 4")
    assert "no third rank" in finished.error(3)
    assert finished.column("np") == ["2"]
    assert "1 of 2 launches failed" in finished.err
