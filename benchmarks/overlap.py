"""The figures of --overlap, against planted cases and against a plain C program."""

import shlex
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from allreduce_bench.units import MIB, format_bytes
from benchmarks.harness import (
    OPEN_MPI,
    ROOT,
    TUNED_MALLOC,
    Figures,
    bench,
    interleave,
    launch,
    printed,
    rows_of,
)
from benchmarks.network import across, cluster_of
from benchmarks.report import Report

TOLERANCE = 0.1
# A backend in tests/support/overlapping.py, what it does, its compute, and its known figures.
PLANTED = [
    ("AdvancesByItself", "advances by itself", "idle", 1, 1),
    ("AdvancesHalfway", "advances halfway by itself", "idle", 0.5, 1),
    ("AdvancesInTheWait", "advances only in the wait", "idle", 0, 1),
    ("TakesTheCore", "takes the compute's core", "cache", 0, 2),
]


def planted_overlap(report: Report, launches: int) -> None:
    def figures(backend: str, compute: str) -> Figures:
        flags = f"--backend tests.support.overlapping:{backend} --compute {compute}"
        (row,), _ = rows_of(bench(f"{flags} --sizes 1K --steps 5"))
        return {name: float(row[name]) for name in ("overlap", "compute_slowdown")}

    runs = {backend: partial(figures, backend, compute) for backend, _, compute, *_ in PLANTED}
    found = interleave(runs, launches)
    for backend, what, _, *known in PLANTED:
        for (name, value), wanted in zip(found[backend].items(), known, strict=True):
            least, most = max(0, wanted - TOLERANCE), wanted + TOLERANCE
            report.hold(f"`{name}` of a collective that {what}", value, least, most)


def plain_overlap(report: Report, launches: int) -> None:
    def ours(command: Sequence[object]) -> Figures:
        found = {}
        for row in rows_of(command, **TUNED_MALLOC)[0]:
            size = int(row["size_bytes"])
            found["plain", size], tests[size] = float(row["overlap"]), row["mpi_tests"]
            found["tested", size] = float(row["overlap_with_tests"] or row["overlap"])
        return found

    def in_c(launcher: Sequence[object], *sizes: int) -> Figures:
        pairs = (word for size in sizes for word in (size, tests[size]))
        return printed([*launcher, binary, *pairs], **TUNED_MALLOC)()

    tests: dict[int, str] = {}  # by size, the calls of MPI_Test that we chose last
    with tempfile.TemporaryDirectory() as folder, cluster_of(2) as cluster:
        source, binary = ROOT / "benchmarks/programs/plain_overlap.c", Path(folder, "plain")
        launch([OPEN_MPI / "mpicc", "-O2", source, "-o", binary])
        flags, one_host = "--backend mpi --overlap --sizes", [OPEN_MPI / "mpirun", "-np", 2]
        contestants = {
            ("one host", "ours"): partial(ours, bench(f"{flags} 1M,16M")),
            ("one host", "C"): partial(in_c, one_host, MIB, 16 * MIB),
            ("two hosts", "ours"): partial(ours, across(cluster, 2, bench(f"{flags} 4M"))),
            ("two hosts", "C"): partial(in_c, shlex.split(cluster.mpirun(1, 1)), 4 * MIB),
        }
        found = interleave(contestants, launches)
    rows = [
        (
            f"{format_bytes(size)} on {where}{', with `MPI_Test`' * (way == 'tested')}",
            share,
            found[where, "C"][way, size],
        )
        for where in ("one host", "two hosts")
        for (way, size), share in found[where, "ours"].items()
    ]
    report.table(["Open MPI's all-reduce", "Ours", "Plain C"], rows)
    furthest = max(abs(share - plain) for _, share, plain in rows)
    report.hold(
        "largest difference between our `overlap` on `mpi` and a C program's",
        furthest,
        most=TOLERANCE,
    )
