"""Running a trace's calls."""

from dataclasses import replace

import pytest

from allreduce_bench.replay.command import ReplayJob
from allreduce_bench.replay.fitting import cases_for
from allreduce_bench.replay.traces.groups import parse_groups
from allreduce_bench.replay.traces.reading import read_trace
from allreduce_bench.results.reading import read_results
from tests.support import backends
from tests.support.results import save
from tests.support.running import WITHOUT_MPI, bench, in_process, read_rows, run, torchrun
from tests.support.threads import job_on_threads
from tests.support.traces import (
    annotation,
    by_kind,
    event,
    nccl_line,
    profile,
    record,
    uneven_record,
    written,
)

OURS = "--backend tests.support.backends"
REDUCTIONS = "".join(nccl_line("AllReduce", count) for count in (10, 20, 10, 30))
MIXED = profile(
    record("allreduce", 1000, ranks=range(8)),
    record("_allgather_base", 51, 102, "BFloat16", ranks=[0, 4]),
    record("_reduce_scatter_base", 400, 200, ranks=[0, 1]),
    record("all_to_allv", 7, 12, "Long", ranks=range(8)),
    uneven_record([9, 0, 1, 2, 0, 0, 4, 4], [9, 1, 1, 1, 0, 0, 7, 0]),
    record("broadcast", 3, dtype="Bool", ranks=range(8)),
    record("barrier", 1, ranks=range(8)),
    ranks=8,
)


def test_the_calls_run_in_the_traces_order(tmp_path, monkeypatch):
    seen, step = [], backends.Honest.step

    def watched(self, operation, world):
        if world.rank == 0:
            seen.append(operation.case.size_bytes // 4)
        step(self, operation, world)

    monkeypatch.setattr(backends.Honest, "step", watched)
    path = written(tmp_path / "log", REDUCTIONS)
    finished = job_on_threads(ReplayJob, f"{path} {OURS}:Honest --passes 2").ok()
    assert ",".join(map(str, [10, 20, 10, 30] * 2)) in ",".join(map(str, seen))
    assert by_kind(finished.rows)["allreduce", "float32", "2"] == (4, 280)
    assert "2 (was 4)" in finished.out


@pytest.mark.parametrize(
    ("sent", "received", "matrix"),
    [
        ([5, 1, 0], [1, 1, 1], [[50, 10, 0]] * 3),
        ([1, 1, 1], [5, 1, 0], [[50] * 3, [10] * 3, [0] * 3]),
        ([5, 1, 0, 2], [5, 1, 7, 3], [[60, 20], [100, 20]]),
    ],
    ids=["to the experts", "back", "on fewer ranks"],
)
def test_an_uneven_alltoall_keeps_its_splits(tmp_path, sent, received, matrix):
    trace, ranks = profile(uneven_record(sent, received, row=10)), len(matrix)
    (call,) = read_trace(written(tmp_path / "trace", trace)).calls
    case = next(cases_for(call, ranks))
    assert (case.collective.name, call.size_bytes) == (
        "alltoallv",
        40 * max(sum(sent), sum(received)),
    )
    assert case.pair_counts(case.counts[0], ranks).tolist() == matrix


@pytest.mark.parametrize("fault", ["OneWrongElement", "Cached", "RunsOnce"])
def test_a_wrong_result_has_no_time(tmp_path, fault):
    finished = job_on_threads(ReplayJob, f"{written(tmp_path / 'log', REDUCTIONS)} {OURS}:{fault}")
    assert (finished.code, finished.column("status")) == (1, ["wrong", "wrong"])
    assert finished.column("time_us") == ["", ""]


def test_a_dry_run_names_the_flags_that_it_does_not_use(tmp_path, capfd):
    path = written(tmp_path / "log", REDUCTIONS)
    in_process("replay", path, "--dry-run").ok()
    assert capfd.readouterr().err == ""
    in_process("replay", path, "--dry-run", "-np", 8).ok()
    assert "does not use --np" in capfd.readouterr().err


def test_a_folder_stands_for_its_first_ranks_trace(tmp_path):
    for name, count in (("ddp-rank10", 10), ("ddp-rank2", 2)):
        (tmp_path / name).mkdir()
        written(tmp_path / name / "steps.json", profile(record("allreduce", count)))
    trace = read_trace(tmp_path)
    assert trace.calls[0].elements == 2 and "ddp-rank2/steps.json is read" in trace.notes[0]
    written(tmp_path / "fsdp-rank0.json", MIXED)
    assert "several kinds of file" in in_process("replay", tmp_path, "--dry-run").error()


def test_the_time_of_a_step_leaves_out_the_calls_before_the_steps(tmp_path):
    steps = [event(f"ProfilerStep#{n}", 100 * n, 100) for n in (1, 2)]
    calls = [record("allreduce", 8, at=at) for at in (1, 2, 3, 4, 110, 210)]
    path = written(tmp_path / "trace", profile(*steps, *calls))
    finished = job_on_threads(ReplayJob, f"{path} {OURS}:Honest --passes 3").ok()
    whole, each = (float(finished.rows[-1][name]) for name in ("time_us", "time_per_step_us"))
    assert each == pytest.approx(whole / 6, rel=1e-4) and " a step, and" in finished.out


def test_the_user_can_state_the_groups_that_a_gloo_trace_lacks(tmp_path):
    calls = [annotation("gloo:all_reduce", [8], dtype=dtype) for dtype in ("float", "c10::Half")]
    path = written(tmp_path / "trace", profile(*calls, annotation("gloo:all_gather", [5]), ranks=8))

    def groups(text):
        found = read_trace(path, groups=parse_groups(text)).calls
        return [(call.kind.group_size, call.stride, call.elements) for call in found]

    assert groups("allreduce=2,allgather=4:2") == [(2, 1, 8), (2, 1, 8), (4, 2, 20)]
    assert groups("allreduce=2,allreduce/float16=2:4") == [(2, 1, 8), (2, 4, 8), (8, 1, 40)]
    for text, message in (("allreduce=3", "does not divide"), ("alltoall=2", "fits no call")):
        assert message in in_process("replay", path, "--dry-run", "--groups", text).error()


def test_a_trace_that_ran_only_in_part_has_no_total(tmp_path, monkeypatch):
    def unsupported(self, case, world):
        return None if case.collective.reduces else "it lacks it"

    monkeypatch.setattr(backends.Honest, "unsupported", unsupported)
    path = written(tmp_path / "log", REDUCTIONS + nccl_line("Broadcast", 5))
    finished = job_on_threads(ReplayJob, f"{path} {OURS}:Honest")
    assert (finished.code, finished.column("status")) == (1, ["ok", "unsupported", "unsupported"])
    assert (finished.rows[-1]["time_us"], "trace takes" in finished.out) == ("", False)


def test_the_time_of_a_cut_trace_is_not_called_the_traces(tmp_path):
    path = written(tmp_path / "log", REDUCTIONS[:-80])
    out = job_on_threads(ReplayJob, f"{path} {OURS}:Honest --passes 1").ok().out
    assert "the readable part of the trace takes" in out


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("replay")
    flags = f"-np 4 --backend mpi,cpu,torch-gloo --passes 1 --csv {folder}/r.csv"
    finished = run(f"python -m allreduce_bench replay {written(folder / 't.json', MIXED)} {flags}")
    finished.rows = read_rows(folder / "r.csv")
    return finished.ok(), folder / "r.csv"


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["mpi", "cpu", "torch-gloo"])
def test_groups_and_sizes_are_fitted_to_the_job_and_that_is_said(mixed, backend):
    rows = [row for row in mixed[0].rows if row["backend"] == backend]
    assert by_kind(rows) == {
        ("allreduce", "float32", "4"): (1, 4000),
        ("reduce_scatter", "float32", "2"): (1, 1600),
        ("allgather", "bfloat16", "2"): (1, 204),
        ("alltoall", "int64", "4"): (1, 64),
        ("alltoallv", "float32", "4"): (1, 80),
        ("broadcast", "bool", "4"): (1, 3),
        ("barrier", "", "4"): (1, 0),
        ("all", "", ""): (7, 5951),
    }
    notes = {row["collective"]: row["note"] for row in rows}
    assert "rounded up" in notes["alltoall"] and "run as uint8" in notes["broadcast"]
    *times, total = (float(row["time_us"]) for row in rows)
    assert total == pytest.approx(sum(times), rel=1e-4)


@pytest.mark.slow
def test_saved_replays_are_compared_and_reported(mixed, tmp_path):
    rows = read_results([mixed[1]]).rows

    def launches(name, factor):
        copies = [
            replace(row, run_id=f"{name}{n}", time_us=row.time_us * factor * (1 + n / 100))
            for n in range(6)
            for row in rows
        ]
        return save(tmp_path / f"{name}.csv", copies)

    old, same, slow = launches("old", 1), launches("same", 1), launches("slow", 2)
    assert in_process("compare", old, same, "--strict").code == 0
    assert "REGRESSION" in (slower := in_process("compare", old, slow)).out and slower.code == 1
    in_process("report", old, "-o", tmp_path / "r.html").ok()
    assert "reduce_scatter" in (tmp_path / "r.html").read_text()
    rows[-1] = replace(rows[-1], note="the file is cut short")
    cut = launches("cut", 1)
    assert in_process("compare", old, cut, "--strict").code == 1
    in_process("report", cut, "-o", tmp_path / "r.html").ok()
    assert (
        "does not cover the whole trace: the file is cut short" in (tmp_path / "r.html").read_text()
    )
    assert "replay" in in_process("plot", old, "-o", tmp_path / "p.png").error()
    assert in_process("fit", old).error()


@pytest.mark.slow
def test_real_profiles_of_gloo_and_of_our_backend_have_the_splits(tmp_path):
    run(f"{torchrun(2)} python -m tests.programs.profiled_alltoall {tmp_path}", WITHOUT_MPI).ok()
    for backend in ("gloo", "allreduce_bench"):
        uneven, even = read_trace(tmp_path / f"{backend}.json").calls
        assert (uneven.kind.collective, uneven.splits) == ("alltoallv", ((4, 12), (4, 20)))
        assert (even.kind.collective, even.splits, even.size_bytes) == ("alltoall", None, 32)


@pytest.mark.slow
def test_horovods_own_timeline_replays_on_horovod(tmp_path):
    path = tmp_path / "timeline.json"
    launcher = f"horovodrun -np 2 --timeline-filename {path}"
    (sent,) = (
        bench("--backend horovod --model ResNet50 --max-count 6 --steps 3", launcher).ok().rows
    )
    finished = bench(f"replay {path} --backend horovod --passes 1").ok()
    (row,) = (row for row in finished.rows if row["dtype"] == "float32")
    steps = int(row["trace_steps"])
    assert (row["status"], row["trace_group_size"], steps > 3) == ("ok", "2", True)
    assert (int(row["calls"]), int(row["size_bytes"])) == (
        6 * steps,
        int(sent["size_bytes"]) * steps,
    )
