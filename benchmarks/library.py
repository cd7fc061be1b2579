"""The collectives of `cpu` and the library against the strongest peers, at 2 ranks on one host."""

import statistics
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from allreduce_bench.units import KIB, MIB, format_bytes
from benchmarks.harness import (
    DEEPSPEED,
    INTEL_MPI,
    MPICH,
    OPEN_MPI,
    PINNED,
    ROOT,
    TUNED_MALLOC,
    Contestant,
    bench,
    interleave,
    launch,
    printed,
    ratio,
    times,
)
from benchmarks.report import Report

OTHERS = ("broadcast", "reduce", "allgather", "reduce_scatter", "alltoall")
# Each with its programs, our flags for it, and its best known settings.
MPIS = {
    "Open MPI": (OPEN_MPI, "", {}),
    "Tuned": (OPEN_MPI, "", TUNED_MALLOC),
    "MPICH": (MPICH, PINNED, {}),
    "Intel MPI": (INTEL_MPI, "", {"I_MPI_FABRICS": "shm"}),
}
MPIS = {name: how for name, how in MPIS.items() if how[0].exists()}
TORCHRUN = [
    OPEN_MPI / "torchrun",
    "--standalone",
    "--local-addr",
    "127.0.0.1",
    "--nproc-per-node",
    2,
]


def sizes(report: Report, least: int = 4, most: int = 256 * MIB) -> list[int]:
    every = [4 << shift for shift in range(0, 27, 4 if report.is_quick else 2)]
    return [size for size in every if least <= size <= most]


def listed(sizes: Sequence[int]) -> str:
    return f"--sizes {','.join(map(str, sizes))}"


def on_mpis(flags: str, *key: str, but: str = "") -> dict[str, Contestant]:
    return {
        name: times(bench(f"{flags} --backend mpi {own}", programs), *key, **settings)
        for name, (programs, own, settings) in MPIS.items()
        if name != but
    }


def _allreduce(
    report: Report, launches: int, flags: str, beside: Mapping[str, Contestant]
) -> tuple[dict, dict[int, float]]:
    """Every contestant's times, and by size the least lead. DeepSpeed works only in place."""
    flags = f"{listed(sizes(report))} {flags}"
    contestants = {"`cpu`": times(bench(f"{flags} --backend cpu"), "size_bytes")}
    contestants |= on_mpis(flags, "size_bytes")
    pairs = [(name, "`cpu`") for name in MPIS]
    if DEEPSPEED.exists() and "avx512bw" in Path("/proc/cpuinfo").read_text():
        theirs = bench(
            f"{flags} --in-place --backend benchmarks.programs.deepspeed:DeepSpeed", DEEPSPEED
        )
        contestants["`cpu` in place"] = times(
            bench(f"{flags} --in-place --backend cpu"), "size_bytes"
        )
        contestants["DeepSpeed"] = times(theirs, "size_bytes", OMP_NUM_THREADS="1")
        pairs.append(("DeepSpeed", "`cpu` in place"))
    us = interleave(contestants | beside, launches)
    lead = {s: min(ratio(us[peer][s], us[ours][s]) for peer, ours in pairs) for s in sizes(report)}
    report.table(
        ["Size", *us, "Best peer ÷ `cpu`"],
        ([format_bytes(size), *(us[name].get(size) for name in us), lead[size]] for size in lead),
    )
    return us, lead


def sweep(report: Report, launches: int) -> None:
    resident = bench(f"{listed(sizes(report, MIB))} --backend cpu --buffers resident")
    with tempfile.TemporaryDirectory() as folder:
        source, crossing = ROOT / "benchmarks/programs/crossing.c", Path(folder, "crossing")
        launch(["cc", "-O2", "-pthread", source, "-o", crossing])
        beside = {
            "Resident": times(resident, "size_bytes"),
            "Floor": printed([crossing, *sizes(report)]),
        }
        us, lead = _allreduce(report, launches, "", beside)
    report.hold("the best peer ÷ `cpu`, lowest at any size", min(lead.values()), 1.5)
    report.hold("the same, geometric mean", statistics.geometric_mean(lead.values()), 2)
    over_open_mpis = (
        ratio(us[name][size], us["`cpu`"][size])
        for name in MPIS.keys() - {"Intel MPI"}
        for size in sizes(report, 16 * KIB)
    )
    report.hold("Open MPI or MPICH ÷ `cpu`, lowest from 16 KiB", min(over_open_mpis), 2)
    over_floor = (
        ratio(us[name][size], us["Floor"][size])
        for name in us.keys() - {"Floor"}
        for size in us[name]
    )
    report.hold("anything ÷ the floor, lowest", min(over_floor), 1)


def rotated(report: Report, launches: int) -> None:
    _, lead = _allreduce(report, launches, "--rotate", {})
    report.hold("the best peer ÷ `cpu`, lowest at any size", min(lead.values()), 1.2)


def others(report: Report, launches: int) -> None:
    measured, key = sizes(report, 64, 64 * MIB), ("collective", "size_bytes")
    flags = f"{listed(measured)} --collective {','.join(OTHERS)},barrier"
    us = interleave(
        {
            "cpu": times(bench(f"{flags} --backend cpu"), *key),
            **on_mpis(flags, *key, but="Open MPI"),
        },
        launches,
    )
    ours = us.pop("cpu")
    lead = {case: min(ratio(theirs[case], ours[case]) for theirs in us.values()) for case in ours}
    report.table(
        ["Size", *(f"`{name}`" for name in OTHERS)],
        ([format_bytes(size), *(lead[name, size] for name in OTHERS)] for size in measured),
    )
    for name in OTHERS:
        leads = [lead[name, size] for size in measured]
        report.hold(
            f"`{name}`, the best MPI ÷ `cpu`, geometric mean", statistics.geometric_mean(leads), 1.3
        )
        report.hold(f"`{name}`, lowest at any size", min(leads), 0.9)
    report.hold("`barrier`, the best MPI ÷ `cpu`", lead["barrier", 0], 1.3)


def alltoallv(report: Report, launches: int) -> None:
    measured = sizes(report, KIB, 64 * MIB)
    flags = f"{listed(measured)} --skew 3"
    ours = times(bench(f"{flags} --backend cpu"), "size_bytes")
    us = interleave({"`cpu`": ours, **on_mpis(flags, "size_bytes", but="Open MPI")}, launches)
    lead = {
        size: min(ratio(us[name][size], us["`cpu`"][size]) for name in us if name != "`cpu`")
        for size in measured
    }
    report.table(
        ["Size", *us, "Best MPI ÷ `cpu`"],
        ([format_bytes(size), *(us[name][size] for name in us), lead[size]] for size in lead),
    )
    mean = statistics.geometric_mean(lead.values())
    report.hold("`alltoallv` with a skew of 3, the best MPI ÷ `cpu`, geometric mean", mean, 1)


def python(report: Report, launches: int) -> None:
    program = ["-m", "benchmarks.programs.from_python", *sizes(report)]
    contestants = {
        name: printed(
            [
                programs / "mpiexec",
                "-n",
                2,
                *(["--bind-to", "core"] if own else []),
                programs / "python",
                *program,
            ],
            **settings,
        )
        for name, (programs, own, settings) in MPIS.items()
        if name != "Open MPI"
    }
    us = interleave(contestants, launches)
    lead = {
        size: min(ratio(found["mpi4py", size], found["ours", size]) for found in us.values())
        for size in sizes(report)
    }
    report.table(
        ["Size", "`Communicator`", *(f"mpi4py, {name}" for name in us), "Best ÷ ours"],
        (
            [
                format_bytes(s),
                us["Tuned"]["ours", s],
                *(f["mpi4py", s] for f in us.values()),
                lead[s],
            ]
            for s in lead
        ),
    )
    report.hold(
        "mpi4py on the best MPI ÷ `Communicator`, lowest at any size", min(lead.values()), 1
    )


def torch(report: Report, launches: int) -> None:
    command = [*TORCHRUN, "-m", "benchmarks.programs.from_torch", *sizes(report)]
    us = interleave({"both": printed(command, OMP_NUM_THREADS="1")}, launches)["both"]
    lead = {size: ratio(us["Gloo", size], us["ours", size]) for size in sizes(report)}
    report.table(
        ["Size", "Ours", "Gloo", "Gloo ÷ ours"],
        ([format_bytes(size), us["ours", size], us["Gloo", size], lead[size]] for size in lead),
    )
    report.hold("`dist.all_reduce`, Gloo ÷ ours, lowest at any size", min(lead.values()), 4)
    report.hold(
        "the same up to 64 KiB", min(lead[size] for size in sizes(report, most=64 * KIB)), 10
    )


def ddp(report: Report, launches: int) -> None:
    command = [*TORCHRUN, "-m", "benchmarks.programs.from_torch"]
    found = interleave({"all": printed(command, OMP_NUM_THREADS="1")}, launches)["all"]
    us = {name: step for (name, _), step in found.items()}
    report.table(
        ["", "Ours", "Gloo", "No communication", "Only DDP's buckets"],
        [["A step (ms)", *(us[name] / 1e3 for name in ("ours", "Gloo", "alone", "buckets"))]],
    )
    report.hold("a DDP step, Gloo ÷ ours", ratio(us["Gloo"], us["ours"]), 1.15)
    report.hold("no communication ÷ ours", ratio(us["alone"], us["ours"]), 0.93)


def rounding(report: Report, launches: int) -> None:
    mpirun = [OPEN_MPI / "mpirun", "-np", 8, "--oversubscribe", "--bind-to", "none"]
    share = float(
        launch([*mpirun, OPEN_MPI / "python", "-m", "benchmarks.programs.rounding"]).output
    )
    report.hold(
        "share of a bfloat16 sum on 8 ranks that is the float32 sum, rounded once", share, 1
    )
