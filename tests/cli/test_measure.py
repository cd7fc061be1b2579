import json
import os
import pty
import re
import statistics
import subprocess

import pytest

from allreduce_bench.analysis.row_findings import busbw_findings, result_findings
from allreduce_bench.commands.benchmark import Measure
from tests.support.results import collective_row
from tests.support.running import (
    ENVIRONMENT,
    bench,
    compiled,
    hiding,
    in_process,
    mpirun,
    read_rows,
    run,
)
from tests.support.threads import job_on_threads

CORES = len(os.sched_getaffinity(0))
QUICK = "--backend mpi --sizes 4 --steps 2 --warmup-steps 1"
# Reports every time that the main thread gives up its core while it waits in an all-reduce.
YIELD_COUNTER = """
#include <mpi.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>
static __thread int yields;
int sched_yield(void) { yields++; return syscall(SYS_sched_yield); }
int MPI_Allreduce(const void *in, void *out, int count, MPI_Datatype type, MPI_Op op, MPI_Comm c) {
    int before = yields, error = PMPI_Allreduce(in, out, count, type, op, c);
    if (yields > before) puts("yielded");
    return error;
}
"""


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    outputs = "--csv r.csv --samples s.csv --plot p.svg --label '=cost $5_{ <b> $'"
    env = hiding("tensorflow", "horovod", "cupy") | {"NCCL_ALGO": "Ring", "NCCL_TOKEN": "hunter2"}
    command = f"python -m allreduce_bench -np 3 --sizes 4:1M:x64 --steps 9 {outputs}"
    finished = run(command, env, folder).ok()
    finished.rows = read_rows(folder / "r.csv")
    return folder, finished


@pytest.mark.quick_launch
def test_the_default_backends_give_a_checked_row_per_size(sweep):
    _, finished = sweep
    assert finished.column("backend") == ["mpi"] * 4 + ["cpu"] * 4
    assert finished.column("size_bytes") == ["4", "256", "16384", "1048576"] * 2
    assert finished.column("buffers") == [""] * 4 + ["private"] * 4
    assert {(row["status"], row["loop"], row["np"]) for row in finished.rows} == {
        ("ok", "native", "3")
    }


@pytest.mark.quick_launch
def test_every_figure_follows_from_the_saved_steps(sweep):
    folder, finished = sweep
    samples = read_rows(folder / "s.csv")
    assert len(samples) == 8 * 3 * 9
    for index, row in enumerate(finished.rows):
        times = [float(sample["time_us"]) for sample in samples[27 * index : 27 * (index + 1)]]
        slowest = [max(times[step::9]) for step in range(9)]
        size, seconds = int(row["size_bytes"]), statistics.median(slowest) / 1e6
        rates = [4 * 2 * size / 2**30 / (time / 1e6) for time in slowest]
        wanted = {
            "time_us": seconds * 1e6,
            "time_min_us": min(slowest),
            "time_mean_us": statistics.fmean(times),
            "algbw_gb_s": size / seconds / 1e9,
            "busbw_gb_s": size / seconds / 1e9 * 4 / 3,
            "equivalent_gib_s": 4 * 2 * size / seconds / 2**30,
            "equivalent_mean_gib_s": statistics.fmean(rates),
            "equivalent_1p96sd_gib_s": 1.96 * statistics.pstdev(rates),
        }
        assert {name: float(row[name]) for name in wanted} == pytest.approx(wanted, rel=2e-3)


@pytest.mark.quick_launch
def test_rank_0_prints_a_header_and_an_aligned_table(sweep):
    lines = sweep[1].out.splitlines()
    assert re.match(r"# allreduce-bench .* 3 ranks on 1 host .*(Open MPI|MPICH) \d", lines[0])
    table = [line for line in lines if not line.startswith("#")]
    assert len(table) == 9
    assert {line.index("  ok") for line in table[1:]} == {table[0].index("  status")}
    assert "\r" not in sweep[1].out + sweep[1].err


@pytest.mark.quick_launch
def test_the_settings_are_recorded_but_no_secret(sweep):
    folder, finished = sweep
    text = (folder / "r.csv.meta.jsonl").read_text()
    saved = json.loads(text)
    assert {saved["run_id"]} == set(finished.column("run_id"))
    assert saved["settings"]["NCCL_ALGO"] == "Ring"
    parameters = set(finished.rows[0]["parameters"].split(";"))
    assert {"NCCL_ALGO=Ring", "loop=native", "thread_level=single"} < parameters
    assert f"mpi={saved['versions']['mpi']}" in parameters
    text += (folder / "r.csv").read_text()
    assert "hunter2" not in text and "NCCL_TOKEN" not in text and "PATH" not in text


@pytest.mark.quick_launch
def test_the_plot_and_the_label_stay_text(sweep):
    folder, finished = sweep
    assert set(finished.column("label")) == {"'=cost $5_{ <b> $"}
    # Matplotlib draws letters as paths, each string after a comment that holds it. Read as a
    # formula, this label would not parse.
    assert "<!-- [=cost $5_{ &lt;b&gt; $] mpi -->" in (folder / "p.svg").read_text()


def test_a_step_takes_as_long_as_its_slowest_rank():
    flags = "--backend tests.support.backends:SlowOnRank1 --sizes 4 --steps 3"
    (row,) = job_on_threads(Measure, flags).ok().rows
    assert float(row["time_us"]) >= 20_000
    assert row["loop"] == "python"


@pytest.mark.slow
def test_kungfus_command_line():
    flags = "--method CPU --model ResNet50 --fuse --steps 10 --warmup-steps 5 --verbose"
    finished = bench(flags).ok()
    (row,) = finished.rows
    assert (row["size_bytes"], row["tensors"], row["steps"]) == ("102334368", "214", "10")
    pattern = (
        r'RESULT: (\S+) \+-\S+ \(GiB/s\) {"method":"CPU","np":2,"model":"ResNet50","fuse":true}'
    )
    rate = float(re.fullmatch(pattern, finished.out.splitlines()[-1])[1])
    assert rate == pytest.approx(float(row["equivalent_mean_gib_s"]), rel=1e-5)
    assert len(re.findall(r"^warmup step \d+, .* GiB/s$", finished.out, re.M)) == 5
    assert len(re.findall(r"^step \d+, .* GiB/s$", finished.out, re.M)) == 10


@pytest.mark.slow
def test_the_products_own_checks_pass_on_every_collective():
    lists = "--collective allreduce,broadcast,reduce,allgather,reduce_scatter,alltoall,sendrecv"
    flags = f"-np 3 --backend mpi,cpu {lists} --dtype bfloat16,int64 --op avg,min --sizes 8,5000"
    finished = bench(f"{flags} --steps 2 --warmup-steps 0").ok()
    statuses = {(row["backend"], row["collective"], row["status"]) for row in finished.rows}
    assert len({c for b, c, status in statuses if (b, status) == ("mpi", "ok")}) == 7
    assert len({c for b, c, status in statuses if (b, status) == ("cpu", "ok")}) == 6
    assert ("cpu", "sendrecv", "unsupported") in statuses
    assert all(row["note"] for row in finished.rows if row["status"] != "ok")
    assert all(
        bool(row["equivalent_gib_s"]) <= (row["collective"] == "allreduce") for row in finished.rows
    )


def test_one_rank_warns_and_has_no_rates():
    finished = job_on_threads(Measure, "--sizes 4 --steps 2", ranks=1).ok()
    assert "one rank communicates nothing" in finished.err
    assert finished.rows[0]["busbw_gb_s"] == finished.rows[0]["equivalent_gib_s"] == ""


@pytest.mark.skipif(CORES > 8, reason="would start too many ranks")
@pytest.mark.slow
@pytest.mark.alone
def test_more_ranks_than_cores_are_flagged_and_do_not_spin(tmp_path):
    counter = compiled(YIELD_COUNTER, tmp_path / "counter.so")
    # With slots to spare, mpirun itself does not know that the ranks outnumber the cores.
    launcher = f"mpirun -np {2 * CORES} -H localhost:16 -x LD_PRELOAD={counter}"
    finished = bench("--backend mpi,cpu --sizes 4 --steps 20", launcher).ok()
    assert finished.out.count("yielded") >= 20
    assert set(finished.column("oversubscribed")) == {"true"}
    assert finished.err.count("oversubscribed") == 1


@pytest.mark.slow
def test_the_example_hostfile_under_mpirun():
    finished = bench(QUICK, "mpirun -np 4 --hostfile hostfiles/localhost").ok()
    assert finished.column("np") == ["4"]


@pytest.mark.slow
def test_a_terminal_shows_progress():
    ours, theirs = pty.openpty()
    command = f"python -m allreduce_bench {QUICK}".split()
    subprocess.run(command, env=ENVIRONMENT, stderr=theirs, stdout=subprocess.DEVNULL, check=True)
    assert "timing of mpi allreduce 4 B float32 sum [1/1]" in os.read(ours, 1 << 16).decode()


@pytest.mark.slow
def test_a_size_beyond_memory_is_skipped_and_the_sweep_goes_on():
    finished = bench("--backend mpi,cpu --sizes 64T,4 --steps 2").ok()
    assert finished.column("status") == ["skipped", "ok"] * 2
    assert "of memory" in finished.rows[0]["note"]


@pytest.mark.slow
def test_nothing_that_can_run_is_exit_2():
    assert "has no gather" in bench("--backend cpu --collective gather --sizes 64").error()


@pytest.mark.parametrize(("least", "code", "word"), [(1e-6, 0, "PASS"), (1e6, 1, "FAIL")])
def test_the_acceptance_gate(least, code, word):
    finished = job_on_threads(Measure, f"--sizes 4K --steps 2 --min-busbw {least}")
    assert finished.code == code
    assert finished.out.splitlines()[-1].startswith(f"{word}: tests.support.backends:Honest")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--sizes 4Q", "such as 4096, 64K"),
        ("--model ResNet5", "Did you mean ResNet50"),
        ("--backend gloo", "mpi, cpu, nccl"),
        ("--dtype float8", "bfloat16"),
        ("--steps 0", "1 or more"),
        ("-np 0", "whole number"),
        ("--fuse", "Add --model"),
        ("--model VGG16 --sizes 4", "Give only one"),
        ("--backend mpi --buffers resident", "apply to the cpu backend"),
        ("--csv /no/such/folder/r.csv", "cannot write"),
        ("--plot picture.bmp", ".png, .svg or .pdf"),
        ("--csv same.svg --plot same.svg", "same file"),
        ("-np 5 -H localhost:4", "--oversubscribe"),
        ("--size 4", "unrecognized"),
        ("plott", "Did you mean plot"),
    ],
)
def test_bad_input_is_refused_before_any_launch(arguments, message):
    finished = in_process(*arguments.split())
    assert message in finished.error()
    assert finished.out == ""


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--sizes 4Q", "bad size"),
        ("-np 2", "already started 3"),
        ("--backend no:Such", "cannot load"),
    ],
)
@pytest.mark.slow
def test_under_a_launcher_a_refusal_is_said_once(arguments, message):
    assert message in bench(arguments, mpirun(3)).error()


def test_a_file_of_another_kind_is_left_as_it_was(tmp_path):
    (tmp_path / "notes.csv").write_text("a,b\n1,2\n")
    assert "left as it is" in in_process("--csv", tmp_path / "notes.csv").error()
    assert (tmp_path / "notes.csv").read_text() == "a,b\n1,2\n"


@pytest.mark.slow
def test_the_python_function():
    program = (
        "import allreduce_bench, numpy\n"
        "rows = allreduce_bench.all_reduce_benchmark([10, 5000], numpy.float16, 'CPU,mpi')\n"
        "try: allreduce_bench.all_reduce_benchmark([0])\n"
        "except ValueError: print([(r.backend, r.size_bytes, r.status, r.np) for r in rows])"
    )
    finished = run([*mpirun(2).split(), "python", "-c", program]).ok()
    assert finished.out.count("[('mpi', 10020, 'ok', 2), ('cpu', 10020, 'ok', 2)]") == 2


def test_a_case_that_no_default_backend_has_does_not_pass_a_gate():
    lacked = collective_row(dtype="f8e4m3", status="unsupported", time_us=None, note="no fp8")
    for others, statuses in (
        ([], {"pass", "unknown"}),
        ([collective_row(dtype="f8e4m3", backend="nccl")], {"pass"}),
    ):
        rows = [collective_row(), lacked, *others]
        for findings in (busbw_findings(rows, 1e-9, False), result_findings(rows, False)):
            assert {found.status for found in findings} == statuses
