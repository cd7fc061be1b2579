"""`replay --dry-run`."""

import gzip
import json
import random
import tracemalloc

import pytest

from allreduce_bench.replay.traces import streaming
from allreduce_bench.replay.traces.reading import read_trace
from tests.support.running import ROOT, hiding, in_process, read_rows, run
from tests.support.traces import annotation, by_kind, event, nccl_line, profile, record, written

TWO_STEPS = profile(
    record("broadcast", 10, dtype="Long", at=1, kernel_us=5),
    event("ProfilerStep#1", 100, 100),
    record("allreduce", 1000, at=110, kernel_us=30),
    record("wait", 1000, at=120)[0],
    record("_allgather_base", 50, 100, "BFloat16", ranks=[0, 2], at=130, kernel_us=7),
    event("ProfilerStep#2", 200, 100),
    record("allreduce", 3000, at=210, kernel_us=50),
    record("_reduce_scatter_base", 400, 100, at=230, kernel_us=8),
)
IN_TWO_STEPS = {
    ("allreduce", "float32", "4"): (2, 16000),
    ("reduce_scatter", "float32", "4"): (1, 1600),
    ("allgather", "bfloat16", "2"): (1, 200),
    ("broadcast", "int64", "4"): (1, 80),
    ("all", "", ""): (5, 17880),
}
LOG = "".join(
    [
        "wren01:11:11 [0] NCCL INFO Bootstrap : Using eth0\n",
        nccl_line("AllReduce", 1000),
        nccl_line("AllReduce", 1000, pid=12),
        "Epoch 1: 50%\r" + nccl_line("AllGather", 100, datatype=9, ranks=2),
        nccl_line("ReduceScatter", 100, op=4),
        nccl_line("Send", 64, datatype=0),
        nccl_line("Recv", 64, datatype=0),
    ]
)


@pytest.fixture
def dry_run(tmp_path, capfd):
    def dry_run(content, *flags):
        path, rows = tmp_path / "trace", tmp_path / "rows.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        rows.unlink(missing_ok=True)
        finished = in_process("replay", path, "--dry-run", "--csv", rows, *flags)
        out, err = capfd.readouterr()  # a job's console writes to the descriptors
        finished.out, finished.err = finished.out + out, finished.err + err
        finished.rows = read_rows(rows)
        return finished

    return dry_run


def test_each_call_counts_once_and_takes_its_kernels_time(dry_run):
    finished = dry_run(TWO_STEPS).ok()
    assert by_kind(finished.rows) == IN_TWO_STEPS
    assert finished.column("trace_time_us") == ["80", "8", "7", "5", "100"]
    assert set(finished.column("status")) == {"unchecked"}
    total = next(line for line in finished.out.splitlines() if line.startswith("all "))
    assert total.split()[-3:] == ["2", "8.691", "KiB"]
    assert "1 call outside the steps" in finished.out


def test_a_dry_run_is_no_baseline(dry_run, tmp_path):
    for name in ("old", "new"):
        dry_run(TWO_STEPS).ok()
        (tmp_path / "rows.csv").rename(tmp_path / f"{name}.csv")
    compared = in_process("compare", tmp_path / "old.csv", tmp_path / "new.csv", "--strict")
    assert "no measured case" in compared.error()


def test_the_time_to_enqueue_is_not_the_time_of_a_call(dry_run):
    for calls in (record("allreduce", 8), annotation("nccl:all_reduce", [2, 4])):
        finished = dry_run(profile(calls)).ok()
        assert finished.column("size_bytes") == ["32", "32"]
        assert finished.column("time_us") == finished.column("trace_time_us") == ["", ""]


def test_an_annotation_of_a_gather_shows_one_chunk(dry_run):
    finished = dry_run(profile(annotation("gloo:all_gather", [5], duration=9), ranks=3)).ok()
    assert by_kind(finished.rows)["allgather", "float32", "3"] == (1, 60)
    assert finished.column("trace_time_us") == ["9", "9"]


def test_an_uneven_alltoall_is_said(dry_run):
    assert "alltoall is uneven" in dry_run(profile(record("all_to_allv", 8, 12))).ok().out
    assert "uneven" not in dry_run(profile(record("all_to_all", 8))).ok().out


def test_an_nccl_log_is_one_ranks_and_counts_chunks(dry_run):
    finished = dry_run(LOG).ok()
    assert by_kind(finished.rows) == {
        ("allreduce", "float32", "4"): (1, 4000),
        ("reduce_scatter", "float32", "4"): (1, 1600),
        ("allgather", "bfloat16", "2"): (1, 400),
        ("sendrecv", "int8", "4"): (1, 64),
        ("all", "", ""): (4, 6064),
    }
    assert "only the first is read: wren01:11" in finished.out


@pytest.mark.parametrize("text", [TWO_STEPS, LOG], ids=["profile", "log"])
@pytest.mark.parametrize(
    "saved",
    [
        lambda text: gzip.compress(text.encode()),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
    ],
    ids=["gzip", "notepad", "powershell"],
)
def test_however_it_was_saved(dry_run, text, saved):
    assert dry_run(saved(text)).ok().out == dry_run(text).out


@pytest.mark.parametrize("packed", [bytes, lambda content: gzip.compress(content, 0)])
def test_one_cut_anywhere_gives_what_it_has_and_a_warning(dry_run, packed):
    whole = packed(TWO_STEPS.encode())
    counts = []
    for end in sorted(random.Random(1).sample(range(len(whole) - 1), 40)):
        finished = dry_run(whole[:end])
        if finished.code:
            assert "has no collective" in finished.error()
        else:
            assert "cut short" in finished.err and "cut short" in finished.rows[-1]["note"]
        counts.append(int(finished.rows[-1]["calls"]) if finished.rows else 0)
    assert counts == sorted(counts) and set(counts) == {0, 1, 2, 3, 4, 5}


def test_a_line_that_is_cut_is_counted(dry_run):
    assert "1 call left out: its line is cut" in dry_run(LOG + LOG[50:110]).ok().err


def test_with_no_shapes_it_says_how_to_record_them(dry_run):
    bare = annotation("gloo:all_reduce", None)
    assert "Pass record_shapes=True" in dry_run(profile(bare)).error()
    partly = dry_run(profile(bare, annotation("gloo:all_reduce", [1]))).ok()
    assert "1 call left out: no shape" in partly.err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "NCCL_DEBUG_SUBSYS=COLL"),
        ('{"model_type": "bert"}', "has no collective"),
        (random.Random(2).randbytes(5000), "trace"),
        ('{"traceEvents": ' + "[" * 100_000, "cut short or damaged"),
        ('{"traceEvents": [{"name": "' + "x" * (5 << 20), "an event of more than 4 MiB"),
        (profile(record("allreduce", -1)[0]), "cannot be read"),
        (profile(record("allreduce", 1, dtype="Quaternion")[0]), "cannot be read"),
    ],
    ids=range(7),
)
def test_refusals(dry_run, content, message):
    assert message in dry_run(content).error()


@pytest.mark.parametrize("packed", [bytes, gzip.compress])
def test_the_limit_is_on_the_unpacked_size(dry_run, monkeypatch, packed):
    monkeypatch.setattr(streaming, "MAX_TRACE_BYTES", 1 << 20)
    assert "more than the limit of 1 MiB" in dry_run(packed(LOG.encode() * 2000)).error()


def test_memory_does_not_grow_with_the_file(tmp_path):
    def peak(repeats):
        filler = [event("aten::mm", stack="frame " * 500)] * repeats
        path = written(tmp_path / "trace", profile(filler, record("allreduce", 8)))
        tracemalloc.start()
        assert len(read_trace(path).calls) == 1
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(500) + (2 << 20) > peak(5000)


def test_a_dry_run_is_no_pass(dry_run, tmp_path):
    assert json.loads(dry_run(TWO_STEPS, "--json", "-").ok().out)["verdict"] == "unknown"
    old = (tmp_path / "rows.csv").rename(tmp_path / "old.csv")
    dry_run(TWO_STEPS).ok()
    assert in_process("compare", old, tmp_path / "rows.csv", "--strict").code


@pytest.mark.slow
def test_a_dry_run_needs_no_mpi_and_no_framework(tmp_path):
    command = f"python -m allreduce_bench replay {written(tmp_path / 'log', LOG)} --dry-run"
    assert "6,064" in run(command, hiding("mpi4py", "torch", "tensorflow")).ok().out


@pytest.mark.parametrize(
    ("name", "ranks", "wanted"),
    [
        ("resnet50_ddp_nccl", 2, {"allreduce": (15, 306_684_384), "broadcast": (6, 638_712)}),
        ("gloo_300_ranks", 300, {"allreduce": (10, 48_073_640)}),
        (
            "old_format_128_ranks",
            128,
            {
                "allreduce": (4, 314_195_708),
                "alltoall": (4, 850_250_752),
                "allgather": (2, 2 * 64 * 16_777_216),  # its output holds 64 chunks
            },
        ),
    ],
)
def test_real_traces(name, ranks, wanted):
    if not (path := ROOT.parent / "shared" / "traces" / f"{name}.json.gz").exists():
        pytest.skip("there is no folder of real traces beside the checkout")
    trace, found = read_trace(path), {}
    for call in trace.calls:
        calls, size = found.get(call.kind.collective, (0, 0))
        found[call.kind.collective] = (calls + 1, size + call.size_bytes)
    assert (trace.ranks, found, trace.gaps) == (ranks, wanted, [])


REDUCTION = nccl_line("AllReduce", 10)


def test_a_logs_calls_are_found_whatever_surrounds_them(dry_run):
    launchers = ["[1,0]<stdout>:", " 0: ", "[2025-01-01 10:00:00] ", "\x1b[36m(W pid=11)\x1b[0m "]
    unended = ["loading\x1b[A", "", "loss 0.53", "step 7"]
    for text, calls in [
        ("".join(before + REDUCTION for before in launchers), 4),
        ("".join(before + REDUCTION for before in unended), 4),
        ('{"lr": 0.1}\n' + "\x1b[0mwarming up\n" * 200 + REDUCTION, 1),
        ('[{"lr": 0.1}]\n' + REDUCTION, 1),
        (REDUCTION + REDUCTION.replace(" ", "\xa0"), 2),
        (REDUCTION.replace("\n", "\r") * 4000, 4000),
    ]:
        finished = dry_run(text).ok()
        assert (int(finished.rows[-1]["calls"]), finished.err) == (calls, "")
        assert "only the first" not in finished.out


def test_a_host_whose_name_ends_in_anothers_is_another_rank(dry_run):
    other = "big" + REDUCTION.replace("comm 0x55", "comm 0x66")
    assert dry_run(REDUCTION + other).ok().rows[-1]["calls"] == "1"


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        (REDUCTION[15:] + REDUCTION * 2, "1 call left out: its line is cut"),
        (REDUCTION * 2 + REDUCTION[:32], "its last line is unfinished"),
        (REDUCTION + REDUCTION[:-1] + " [repeated 70x across cluster]\n", "RAY_DEDUP_LOGS=0"),
    ],
    ids=["head", "tail", "ray"],
)
def test_a_log_that_lacks_calls_says_so(dry_run, text, warning):
    finished = dry_run(text).ok()
    assert finished.rows[-1]["calls"] == "2" and warning in finished.err


def test_an_id_past_63_bits_is_no_damage(dry_run):
    finished = dry_run(profile(event("aten::mm", id=2**64 - 5), record("allreduce", 8))).ok()
    assert (finished.rows[-1]["calls"], finished.err) == ("1", "")


@pytest.mark.parametrize(("last_us", "steps"), [(1, "1"), (100, "2")])
def test_the_step_that_a_loops_end_begins_is_no_step(dry_run, last_us, steps):
    marks = [event("ProfilerStep#0", 0, 100), event("ProfilerStep#1", 100, last_us)]
    assert dry_run(profile(marks, record("allreduce", 8))).ok().rows[-1]["trace_steps"] == steps


def test_gloos_reduce_scatters_are_the_allreduces_that_follow_them(dry_run):
    def asked(name, at, *shapes):
        return event(f"c10d::{name}", at, **{"Input Dims": shapes})

    calls = [
        annotation("gloo:all_reduce", [8], at=1, dtype="long"),
        annotation("gloo:all_reduce", [8], at=3),
        asked("_reduce_scatter_base_", 2, [2], [8]),
        asked("reduce_scatter_tensor_coalesced_", 4, [[10], [5]], [[20], [10]]),
        annotation("gloo:all_reduce", [20], at=5),
        annotation("gloo:all_reduce", [10], at=6),
    ]
    assert by_kind(dry_run(profile(calls)).ok().rows) == {
        ("allreduce", "int64", "4"): (1, 64),
        ("reduce_scatter", "float32", "4"): (1, 32),
        ("reduce_scatter", "float32", "2"): (2, 120),
        ("all", "", ""): (4, 216),
    }


def test_a_cut_that_hides_gloos_reduce_scatters_warns_of_their_names(dry_run):
    asked = event("c10d::_reduce_scatter_base_", 1, **{"Input Dims": [[2], [8]]})
    whole = profile(annotation("gloo:all_reduce", [8], at=2), asked)
    assert "may be misnamed" in dry_run(whole[: whole.index("c10d::")]).ok().err
    assert "misnamed" not in dry_run(whole[:-3]).ok().err + dry_run(whole).ok().err


def test_annotations_that_are_all_there_is_of_a_call_are_not_dropped(dry_run):
    calls = [annotation("nccl:_broadcast_oop", [8]), annotation("nccl:coalesced", None)]
    finished = dry_run(profile(calls)).ok()
    assert by_kind(finished.rows)["broadcast", "float32", "4"] == (1, 32)
    assert "uneven allgather" in finished.out and "a coalesced batch" in finished.err


def test_the_total_time_is_that_of_the_calls_counted(dry_run):
    ends = [annotation("gloo:send", [8], duration=3), annotation("gloo:recv", [8], duration=40)]
    finished = dry_run(profile(ends, annotation("gloo:send", [8], duration=-2))).ok()
    assert finished.column("trace_time_us") == ["3", "3"] and "1 call left out" in finished.err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            profile(annotation("gloo:all_reduce", None), annotation("gloo:barrier", None)),
            "Pass record_shapes=True",
        ),
        (
            profile(annotation("aten::ones", [8]), annotation("gloo:scatter", None)),
            "only the trace of a scatter's root",
        ),
        (
            profile([annotation("gloo:all_reduce", [8]) | {"pid": pid} for pid in (1, 2)]),
            "the calls of 2 processes",
        ),
        (LOG.splitlines(keepends=True)[0], "NCCL logged no call"),
        ("\n", "it is empty"),
        ('{"traceEvents": [{"id": ' + "7" * 5000 + "}]}", "cut short or damaged"),
        (b"BZh91AY&SY", "in no format that we read"),
    ],
    ids=["barriers", "scatter", "merged", "subsys", "empty", "digits", "bzip2"],
)
def test_a_refusal_gives_the_true_cause(dry_run, content, message):
    assert message in dry_run(content).error()


def test_a_limit_is_a_refusal_even_after_good_calls(dry_run, monkeypatch):
    long = profile(record("allreduce", 8), event("aten::mm", stack="frame " * 900_000))
    assert "an event of more than 4 MiB" in dry_run(long).error()
    monkeypatch.setattr("allreduce_bench.replay.traces.calls.MAX_DISTINCT_CALLS", 1)
    timeline = [
        {"ph": phase, "name": "ALLREDUCE", "ts": 1, "pid": size, "args": args}
        for size in (1, 2)
        for phase, args in [("B", {}), ("E", {"dtype": "float32", "shape": f"[{size}]"})]
    ]
    for content in (TWO_STEPS, LOG, json.dumps(timeline)):
        assert "more than 1 different calls" in dry_run(content).error()


@pytest.mark.parametrize(
    "damage",
    [
        '"{"mode": "fast"}(7): build"',
        '"C:\\path\\"',
        "[" * 5000,
        "7" * 5000,
        '"a"b", "list": [{"a": 1}, {"a": 2}]',
        '"f("}]x"',
    ],
    ids=["quotes", "backslash", "nesting", "digits", "inner list", "early end"],
)
def test_a_broken_event_loses_only_itself(dry_run, damage):
    filler = [event("aten::mm", stack="frame " * 5000)] * 9  # so that it spans chunks
    events = [record("allreduce", 8), event("broken"), filler, record("allreduce", 2, at=9)]
    finished = dry_run(profile(*events).replace('"broken"', damage)).ok()
    assert by_kind(finished.rows)["all", "", ""] == (2, 40)
    assert "left out: not valid JSON" in finished.err and "cut short" not in finished.err


@pytest.mark.parametrize(
    "call",
    [
        record("allreduce", 10, kernel_us=5)[2],
        event("symm_mem::one_shot_all_reduce"),
        annotation("nccl:coalesced", None),
    ],
    ids=["kernel", "operator", "batch"],
)
def test_a_call_whose_time_cannot_be_read_is_counted_as_left_out(tmp_path, call):
    whole = record("allreduce", 1000, at=110, kernel_us=30)[2 if call["cat"] == "kernel" else 1]
    trace = read_trace(written(tmp_path / "trace", profile(whole, call | {"dur": None})))
    assert len(trace.calls) == 1
    assert sum(trace.left_out.values()) == 1


def linked(one, number):
    return one | {"args": one["args"] | {"External id": number}}


def operator(name, at, duration, *shapes):
    return event(name, at, duration, **{"Input Dims": shapes, "Input type": ["c10::BFloat16"]})


def test_symmetric_memorys_operators_are_calls(dry_run):
    finished = dry_run(
        profile(
            event("vllm::all_reduce", 9, 5),
            linked(operator("symm_mem::multimem_all_reduce_", 10, 2, [4, 8], [], []), 1),
            linked(event("void multimem_all_reduce_kernel<c10::BFloat16>", 50, 30, "kernel"), 1),
            operator("symm_mem::one_shot_all_reduce_copy", 20, 2, [999], [8], [], []),
            operator("symm_mem::multimem_all_gather_out", 30, 2, [5], [], [10]),
            operator("symm_mem::reduce_scatter_out", 40, 2, [12], [], [], [6]),
        )
    ).ok()
    assert by_kind(finished.rows) == {
        ("allreduce", "bfloat16", "4"): (2, 80),
        ("reduce_scatter", "bfloat16", "2"): (1, 24),
        ("allgather", "bfloat16", "2"): (1, 20),
        ("all", "", ""): (4, 124),
    }
    assert finished.err == ""


def test_a_call_that_has_no_record_counts_beside_those_that_have(dry_run):
    finished = dry_run(
        profile(
            record("allreduce", 1, kernel_us=20),
            linked(operator("c10d::allgather_into_tensor_coalesced_", 9, 5, [[8]], [[4]]), 2),
            linked(annotation("nccl:all_gather_into_tensor_coalesced", [4], at=10), 3),
            linked(event("ncclDevKernel_AllGather", 50, 600, "kernel"), 2),
        )
    ).ok()
    assert by_kind(finished.rows)["allgather", "float32", "2"] == (1, 32)
    assert (finished.column("trace_time_us"), finished.err) == (["600", "20", "620"], "")


def test_communication_that_belongs_to_no_call_is_counted_in_a_warning(dry_run):
    unread = [
        *(event("ncclDevKernel_AllReduce", at, 300, "kernel") for at in (100, 500)),
        event("vllm::all_reduce", 10, 5),
        event("_C_custom_ar::all_reduce", 11, 2),
        event("void vllm::cross_device_reduce_1stage<half>", 20, 7, "kernel"),
    ]
    harmless = [
        event("triton_poi_fused_all_gather_into_tensor_0", 30, 5, "kernel"),
        event("fsdp::all_gather_copy_in", 40),
        annotation("FSDP::all_gather (layers.0)", None, 50),
    ]
    call = [linked(one, 1) for one in record("allreduce", 1, kernel_us=20)]
    assert dry_run(profile(call, harmless)).ok().err == ""
    finished = dry_run(profile(call, harmless, unread)).ok()
    told = "1 communication operator (vllm::all_reduce), 2 NCCL kernels (600 µs), 1 communication"
    assert told in finished.err and finished.rows[-1]["trace_time_us"] == "20"


def on_communicator(number, count=10, buffer=None):
    line = nccl_line("AllReduce", count).replace("comm 0x55", f"comm 0x5{number}")
    line = line.replace("sendbuff 0x7f00", f"sendbuff 0x{buffer or number}000")
    return line.replace("stream 0x1", f"stream 0x1{number}")


@pytest.mark.parametrize(
    ("lines", "calls"),
    [
        ([on_communicator(gpu, count) for count in (1, 2, 3) for gpu in range(4)], 3),
        ([on_communicator(gpu, count) for count in (1, 2, 3) for gpu in range(4)][:-2], 3),
        (
            [
                "50%\x1b[0m",
                *(on_communicator(gpu, count) for count in (1, 2, 3) for gpu in range(4)),
            ],
            3,
        ),
        ([on_communicator(n, count + n) for count in (1, 2, 3) for n in range(2)], 6),
        ([on_communicator(n, count, buffer=7) for count in (1, 2, 3) for n in range(2)], 6),
        ([on_communicator(n, count) for n in range(2) for count in (1, 2, 3)], 6),
    ],
    ids=[
        "four GPUs",
        "cut",
        "text before the host",
        "other calls",
        "one buffer",
        "one after the other",
    ],
)
def test_one_thread_may_drive_several_gpus_or_several_communicators(dry_run, lines, calls):
    finished = dry_run("".join(lines)).ok()
    assert int(finished.rows[-1]["calls"]) == calls
    assert ("of the log's 4 ranks" in finished.out) == (calls == 3)


def test_threads_on_one_communicator_are_one_rank(dry_run):
    finished = dry_run(REDUCTION + REDUCTION.replace(":11 [0]", ":12 [3]")).ok()
    assert finished.rows[-1]["calls"] == "2" and "only the first" not in finished.out


def test_what_a_timeline_does_not_show_is_said(dry_run):
    ended = {"ph": "E", "ts": 9, "pid": 1, "args": {"dtype": "float32", "shape": "[2, 4]"}}
    finished = dry_run(json.dumps([{"ph": "B", "name": "ADASUM", "ts": 2, "pid": 1}, ended])).ok()
    assert (finished.rows[-1]["size_bytes"], finished.rows[-1]["trace_time_us"]) == ("32", "7")
    assert "Adasum counts as" in finished.out and "no process sets" in finished.out
