import re
import shutil
import signal
from dataclasses import replace

import pytest

from allreduce_bench.results.reading import read_results
from tests.support.cluster import why_no_namespaces, write_script
from tests.support.results import collective_row, dated, save
from tests.support.running import (
    bench,
    finish,
    in_process,
    mpirun,
    read_rows,
    run,
    started,
    wait_until,
)

pytestmark = pytest.mark.slow


QUICK = "--backend mpi --steps 5 --warmup-steps 1"


def interrupt_in_launch(number, command):
    with started(command) as process:
        assert any(line.startswith(f"# Launch {number} ") for line in process.stdout)
        process.send_signal(signal.SIGINT)
        assert finish(process).code == 130


def test_an_interrupted_campaign_resumes_and_ends_with_intervals(tmp_path):
    path = tmp_path / "r.csv"
    command = f"python -m allreduce_bench -np 2,3 --repeats 6 {QUICK} --sizes 1K --csv {path}"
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
    # The two halves of the campaign are one experiment, with launches enough to judge.
    rows = read_results([path]).rows
    slowed = save(tmp_path / "slow.csv", [replace(row, time_us=1e4 * row.time_us) for row in rows])
    shutil.copy(f"{path}.meta.jsonl", f"{slowed}.meta.jsonl")
    compared = in_process("compare", path, slowed)
    assert compared.code == 1
    assert len(re.findall(r"[67] v [67] .* REGRESSION", compared.out)) == 2


def test_a_campaign_resumes_from_a_node_that_shares_no_disk_with_rank_0(tmp_path):
    if reason := why_no_namespaces():
        pytest.skip(reason)
    folder, wrapper = tmp_path / "login", tmp_path / "compute-node"
    folder.mkdir()
    hide = f'mount -t tmpfs -o ro none {folder} && exec "$@"'
    write_script(wrapper, f"""exec unshare --mount sh -c '{hide}' rank "$@" """)
    outputs = f"--csv {folder}/r.csv --samples {folder}/s.csv --plot {folder}/p.png"
    flags = f"--repeats 2 {QUICK} --sizes 1K {outputs} --mpi-args={wrapper}"
    interrupt_in_launch(2, f"python -m allreduce_bench {flags}")
    finished = run(f"python -m allreduce_bench {flags}").ok()
    assert "Resuming: 1 of 2" in finished.err
    assert re.search(r"^mpi +1 KiB +2 ", finished.out, re.M), finished
    results = read_results([folder / "r.csv"])
    described = {run_id for run_id, facts in results.environments.items() if facts.get("hosts")}
    assert {row.run_id for row in results.rows} == described
    assert len(results.environments.keys() - described) <= 1  # the launch that was interrupted
    assert len(read_rows(folder / "s.csv")) >= 2 * 2 * 5
    assert (folder / "p.png").exists()


def test_a_journal_of_rows_that_are_gone_is_not_believed(tmp_path):
    path = tmp_path / "r.csv"
    command = f"python -m allreduce_bench {QUICK} --sizes 1K --repeats 2 --csv {path}"
    interrupt_in_launch(2, command)
    path.unlink()
    save(path, [collective_row(run_id="another")])
    finished = run(command).ok()
    assert "starting afresh" in finished.err and finished.out.count("# Launch ") == 2


def test_compare_fails_on_a_launch_that_crashed_part_way(tmp_path):
    backends = "--backend mpi,tests.support.backends:{} --sizes 4 --steps 5 --csv"
    command = f"python -m allreduce_bench {backends} {tmp_path}/new.csv"
    run(command.format("RaisesOnRank1")).error(3)
    (row,) = read_results([tmp_path / "new.csv"]).rows
    save(tmp_path / "old.csv", dated([replace(row, run_id="old")], -9000))
    compared = in_process("compare", tmp_path / "old.csv", tmp_path / "new.csv")
    assert compared.code == 1 and "with 1 of its 2 rows" in compared.out


@pytest.mark.parametrize("launcher", ["", mpirun(2)], ids=["ours", "another"])
def test_a_night_with_no_row_fails_until_it_is_made_up_for(tmp_path, launcher):
    old, new = tmp_path / "old.csv", tmp_path / "new.csv"
    command = f"{launcher} python -m allreduce_bench --sizes 4 --steps 5 --csv {new} --backend"
    assert run(f"{command} tests.support.backends:Absent").code == 2
    assert not any(tmp_path.iterdir())
    secret = "" if launcher else "'--mpi-args=-x GH_PAT=hunter2'"
    assert run(f"{command} tests.support.backends:RaisesOnRank1 {secret}").code == 3
    assert not any("hunter2" in path.read_text() for path in tmp_path.iterdir())
    for path in (old, new):
        save(path, dated([collective_row(run_id=path.name)], -9000))
    compared = in_process("compare", old, new)
    assert compared.code == 1 and "saved no row" in compared.out
    run(f"{command} mpi").ok()
    assert "saved no row" not in in_process("compare", old, new).out


@pytest.mark.alone
def test_results_get_through_tags_and_chatter_whole(tmp_path):
    wrapper = tmp_path / "chatty"
    chatter = "while kill -0 $$; do echo chatter; sleep 0.001; done >&2 &"
    write_script(wrapper, f'[ "$OMPI_COMM_WORLD_RANK" = 1 ] && {chatter}\nexec "$@"')
    flags = f"--backend mpi --sizes 4,8 --steps 20000 --samples {tmp_path}/s.csv"
    finished = bench(f"{flags} '--mpi-args=--tag-output {wrapper}'").ok()
    assert "chatter" in finished.err
    assert (len(finished.rows), len(read_rows(tmp_path / "s.csv"))) == (2, 2 * 2 * 20000)


def test_results_that_are_lost_on_the_way_fail_the_run(tmp_path):
    wrapper = tmp_path / "filter"
    write_script(wrapper, '{ "$@" 2>&1 >&3 | grep --line-buffered -v is_last >&2; } 3>&1')
    finished = bench(f"{QUICK} --sizes 4 --mpi-args={wrapper}")
    assert "results were lost" in finished.error(3)


def test_a_failed_launch_does_not_end_the_campaign():
    finished = bench(
        "-np 3,2 --backend tests.support.backends:FailsOnThreeRanks --sizes 4 --steps 5"
    )
    assert "no third rank" in finished.error(3)
    assert finished.column("np") == ["2"]
    assert "1 of 2 launches failed" in finished.err


@pytest.mark.parametrize("launcher", ["", mpirun(2)], ids=["ours", "another"])
def test_a_refused_night_fails_if_its_command_has_worked_before(tmp_path, launcher):
    old, new = save(tmp_path / "old.csv", [collective_row()]), tmp_path / "new.csv"
    command = f"{launcher} python -m allreduce_bench {QUICK} --sizes 4 --csv {new} --label"
    run(f"{command} monday").ok()
    assert run(f"{command} typo --dtype flaot32").code == 2
    assert "saved no row" not in in_process("compare", old, new).out
    assert run(f"{command} tuesday", {"MPI4PY_LIBMPI": "/no/libmpi.so"}).code == 2
    assert in_process("compare", old, new).out.count("saved no row") == 1


def test_so_does_a_night_whose_hostfile_has_gone(tmp_path):
    old, new = save(tmp_path / "old.csv", [collective_row()]), tmp_path / "new.csv"
    (hosts := tmp_path / "hosts").write_text("localhost slots=2\n")
    command = f"python -m allreduce_bench {QUICK} --sizes 4 --csv {new} --hostfile {hosts}"
    run(command).ok()
    hosts.unlink()
    assert "hosts" in run(command).error()
    assert "saved no row" in in_process("compare", old, new).out
