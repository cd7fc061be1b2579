"""The collectives of `cpu` at many ranks on one host."""

import re
import statistics
import tempfile
from pathlib import Path

from allreduce_bench import native
from allreduce_bench.comm.host.topology import Locality, build_tree
from allreduce_bench.units import KIB, MIB, format_bytes
from benchmarks.harness import (
    INTEL_MPI,
    OPEN_MPI,
    ROOT,
    TUNED_MALLOC,
    bench,
    interleave,
    launch,
    ratio,
    times,
)
from benchmarks.library import listed
from benchmarks.report import Report

RANKS = (8, 32)
SIZES = (8, 512, 8 * KIB, 64 * KIB, 256 * KIB, MIB, 8 * MIB)
# MPICH is left out. It yields only with its progress throttle, and is then several times slower.
YIELDING_MPIS = {
    "Open MPI": (OPEN_MPI, {**TUNED_MALLOC, "OMPI_MCA_mpi_yield_when_idle": "1"}),
    "Intel MPI": (
        INTEL_MPI,
        {"I_MPI_FABRICS": "shm", "I_MPI_THREAD_YIELD": "2", "I_MPI_SPIN_COUNT": "1"},
    ),
}


def many_ranks(report: Report, launches: int) -> None:
    """Each MPI is compared with `cpu` in the same launch, so both start after the same barrier."""
    flags = f"{listed(SIZES)} --in-place --backend mpi,cpu"
    mpis = {name: how for name, how in YIELDING_MPIS.items() if how[0].exists()}
    us = interleave(
        {
            (ranks, name): times(
                bench(f"-np {ranks} {flags}", programs), "backend", "size_bytes", **settings
            )
            for ranks in RANKS
            for name, (programs, settings) in mpis.items()
        },
        launches,
    )
    rows, leads = [], {ranks: [] for ranks in RANKS}
    for ranks in RANKS:
        for size in SIZES:
            pairs = [(us[ranks, name]["mpi", size], us[ranks, name]["cpu", size]) for name in mpis]
            leads[ranks].append(min(ratio(*pair) for pair in pairs))
            figures = (time for pair in pairs for time in pair)
            rows.append([f"{ranks} ranks, {format_bytes(size)}", *figures, leads[ranks][-1]])
    columns = (column for name in mpis for column in (name, f"`cpu` under {name}"))
    report.table(["Case", *columns, "Best MPI ÷ `cpu`"], rows)
    for ranks, found in leads.items():
        report.hold(
            f"the best yielding MPI ÷ `cpu` at {ranks} ranks, lowest at any size", min(found), 2
        )


def instructions(report: Report, launches: int) -> None:
    """Count one call's instructions on each rank with valgrind, leaving out the waits."""
    calls, folder = 20, ROOT / "allreduce_bench/native"
    sources = [path for path in folder.glob("*.c") if path.name != "module.c"]
    sources.append(ROOT / "benchmarks/programs/counted_calls.c")
    toggles = [
        f"--toggle-collect={name}" for name in ("counted_call", "wait_in_tree", "wait_for_post")
    ]

    def count(program: Path, ranks: int, size: int) -> list[float]:
        parents = build_tree([Locality()] * ranks, native.extension.MAX_FAN_IN)
        out = program.with_name(f"counts-{ranks}-{size}")
        valgrind = ["valgrind", "--tool=callgrind", "--separate-threads=yes", *toggles]
        launch(
            [*valgrind, f"--callgrind-out-file={out}", program, ranks, size, calls, *parents],
            LD_BIND_NOW="1",
        )
        files = out.parent.glob(f"{out.name}-*")
        totals = (int(re.findall(r"^totals: (\d+)", file.read_text(), re.M)[0]) for file in files)
        by_rank = [total / calls for total in totals if total]
        assert len(by_rank) == ranks
        return [statistics.mean(by_rank), max(by_rank)]

    with tempfile.TemporaryDirectory() as scratch:
        program = Path(scratch, "counted_calls")
        launch(["cc", "-O3", "-pthread", f"-I{folder}", *sources, "-o", program])
        found = {n: [*count(program, n, 0), *count(program, n, 8)] for n in (8, 16, 32, 128)}
    columns = [
        f"{call}, {who}" for call in ("Barrier", "8 B") for who in ("mean", "last to arrive")
    ]
    report.table(["Ranks", *columns], ([str(ranks), *row] for ranks, row in found.items()))
    for index, call in ((1, "a barrier"), (3, "an all-reduce of 8 B")):
        for few in (8, 16):  # Eight ranks still signal in pairs, so 16 shows the tree's own growth.
            what = f"the busiest rank's instructions for {call}, 128 ranks ÷ {few}"
            report.hold(what, found[128][index] / found[few][index], most=3)
