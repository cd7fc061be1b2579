"""What `tune` gains for a plain C program, and how `replay` bears a large trace."""

import json
import re
import shlex
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from allreduce_bench.units import KIB, MIB, format_bytes
from benchmarks.collectives import build_plain_loop
from benchmarks.harness import OPEN_MPI, bench, interleave, launch, printed, ratio
from benchmarks.network import across, cluster_of
from benchmarks.report import Report
from tests.support.traces import event, record

# Some lie between the sizes that tune measures.
SIZES = [4, KIB, 24 * KIB, 64 * KIB, 96 * KIB, 192 * KIB, 384 * KIB, MIB, 3 * MIB, 8 * MIB]
TRACE_BYTES = 10**9


def tune(report: Report, launches: int) -> None:
    """Tunes three slow hosts with --builtin-ops-only, which allows the ring."""
    with cluster_of(3) as cluster:
        _tune_and_time(
            report,
            launches,
            lambda out: across(cluster, 3, bench(f"tune --builtin-ops-only --out {out}")),
            shlex.split(cluster.mpirun(1, 1, 1)),
            SIZES,
            least_gain=2,
        )


def tune_host(report: Report, launches: int) -> None:
    """Tunes one host with no flag, so that only safe settings are written."""
    mpirun = [OPEN_MPI / "mpirun", "-np", 2]
    sizes = [*SIZES, 24 * MIB, 64 * MIB]
    _tune_and_time(
        report, launches, lambda out: bench(f"tune -np 2 --out {out}"), mpirun, sizes, 1.1
    )


def _tune_and_time(
    report: Report,
    launches: int,
    tune_into: Callable[[str], list[object]],
    mpirun: Sequence[object],
    sizes: Sequence[int],
    least_gain: float,
) -> None:
    with tempfile.TemporaryDirectory() as folder:
        sourced = ["sh", "-c", f'. {folder}/env.sh && exec "$@"', "sh"]
        first = launch(tune_into(folder))
        print(first.output)
        program = [*mpirun, build_plain_loop(OPEN_MPI, Path(folder, "plain")), *sizes]
        us = interleave(
            {"before": printed(program), "tuned": printed([*sourced, *program])}, launches
        )
        again = launch([*sourced, *tune_into(f"{folder}/again")])
        print(again.output)
    verdicts = set(re.findall("^(TUNED|NOT TUNED|UNCHANGED): ", again.output, re.MULTILINE))
    gains = {size: ratio(us["before"][size], us["tuned"][size]) for size in sizes}
    report.table(
        ["Size", "Defaults", "Tuned", "Gain"],
        ([format_bytes(s), us["before"][s], us["tuned"][s], gains[s]] for s in sizes),
    )
    report.hold("seconds that `tune` takes", first.seconds, most=300)
    largest = sizes[-1]
    report.hold(f"a plain C program's gain at {format_bytes(largest)}", gains[largest], least_gain)
    report.hold(
        "its tuned time ÷ its untuned time, at the worst size", 1 / min(gains.values()), most=1.1
    )
    report.hold("a second run claims no gain", verdicts == {"UNCHANGED"}, 1)


def traces(report: Report, launches: int) -> None:
    operator = event("aten::addmm", **{"Input Dims": [[512], [64, 512]], "Sequence number": 7})
    step = [*record("allreduce", 1000, kernel_us=5), *[operator] * 30]
    text = "".join(f"{json.dumps(one)},\n" for one in step)
    steps = TRACE_BYTES // len(text) + 1
    with tempfile.TemporaryDirectory() as folder:
        with Path(folder, "trace.json").open("w") as file:
            file.write('{"distributedInfo": {"world_size": 4}, "traceEvents": [')
            file.writelines(text for _ in range(steps))
            file.write("{}]}")
        finished = launch(bench(f"replay {file.name} --dry-run"))
    report.hold("every call in 1 GB is found", f" {4000 * steps:,} " in finished.output, 1)
    report.hold("peak memory in MB", finished.peak_bytes / 1e6, most=500)
    print(f"It took {finished.seconds:.0f} s")
