"""The collectives of `cpu` and the library against the strongest peers, at 2 ranks on one host."""

import statistics
import tempfile
from collections.abc import Iterable, Mapping, Sequence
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

OURS = "`cpu`"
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


def least_lead(us: Mapping, peers: Iterable[str], ours: str) -> dict:
    """Return, for each case, the fastest peer's time divided by ours."""
    return {case: min(ratio(us[peer][case], us[ours][case]) for peer in peers) for case in us[ours]}


def _allreduce(report: Report, launches: int, flags: str, beside: Mapping[str, Contestant]) -> dict:
    """Return the times of `cpu`, of every MPI and of those `beside` them."""
    flags = f"{listed(sizes(report))} {flags}"
    contestants = {OURS: times(bench(f"{flags} --backend cpu"), "size_bytes")}
    return interleave({**contestants, **on_mpis(flags, "size_bytes"), **beside}, launches)


def _deepspeed(report: Report, flags: str) -> dict[str, Contestant]:
    """Return DeepSpeed as a contestant, if it can run here. It works only in place."""
    if not (DEEPSPEED.exists() and "avx512bw" in Path("/proc/cpuinfo").read_text()):
        return {}
    backend = "benchmarks.programs.deepspeed:DeepSpeed"
    command = bench(f"{listed(sizes(report))} {flags} --in-place --backend {backend}", DEEPSPEED)
    return {"DeepSpeed": times(command, "size_bytes", OMP_NUM_THREADS="1")}


def _table_by_size(report: Report, columns: Mapping[str, Mapping[int, float]]) -> None:
    report.table(
        ["Size", *columns],
        (
            [format_bytes(size), *(column.get(size) for column in columns.values())]
            for size in next(iter(columns.values()))
        ),
    )


def _hold_leads(
    report: Report, what: str, leads: Iterable[float], lowest: float, mean: float
) -> None:
    leads = list(leads)
    report.hold(f"{what}, lowest at any size", min(leads), lowest)
    report.hold(f"{what}, geometric mean", statistics.geometric_mean(leads), mean)


def in_place(report: Report, launches: int) -> None:
    shared = f"{listed(sizes(report, 64 * KIB))} --in-place --backend cpu --buffers resident"
    beside = {"Shared": times(bench(shared), "size_bytes")}
    us = _allreduce(report, launches, "--in-place", beside | _deepspeed(report, ""))
    lead = least_lead(us, us.keys() - {OURS, "Shared"}, OURS)
    shared_lead = least_lead(us, MPIS, "Shared")
    _table_by_size(report, us | {"Best peer ÷ `cpu`": lead, "Best MPI ÷ shared": shared_lead})
    _hold_leads(report, "the best peer ÷ `cpu`", lead.values(), 1.7, 2.2)
    _hold_leads(report, "the best MPI ÷ `cpu` on shared arrays", shared_lead.values(), 1.5, 2.5)


def sweep(report: Report, launches: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        source, crossing = ROOT / "benchmarks/programs/crossing.c", Path(folder, "crossing")
        launch(["cc", "-O2", "-pthread", source, "-o", crossing])
        us = _allreduce(report, launches, "", {"Floor": printed([crossing, *sizes(report)])})
    _table_by_size(report, us | {"Best MPI ÷ `cpu`": least_lead(us, MPIS, OURS)})
    over_floor = least_lead(us, us.keys() - {"Floor"}, "Floor")
    report.hold("any library's time ÷ the floor, lowest", min(over_floor.values()), 1)


def rotated(report: Report, launches: int) -> None:
    ours_in_place = "`cpu` in place"
    if beside := _deepspeed(report, "--rotate"):
        command = bench(f"{listed(sizes(report))} --rotate --in-place --backend cpu")
        beside = {ours_in_place: times(command, "size_bytes"), **beside}
    us = _allreduce(report, launches, "--rotate", beside)
    lead = least_lead(us, MPIS, OURS)
    if beside:
        over_deepspeed = least_lead(us, ["DeepSpeed"], ours_in_place)
        lead = {size: min(lead[size], over_deepspeed[size]) for size in lead}
    _table_by_size(report, us | {"Best peer ÷ `cpu`": lead})
    report.hold("the best peer ÷ `cpu`, lowest at any size", min(lead.values()), 1.2)


def _leads_by_collective(
    report: Report,
    launches: int,
    names: Sequence[str],
    measured: Sequence[int],
    own_flags: str = "",
) -> dict[str, dict[int, float]]:
    """Measure the best MPI's time divided by `cpu`'s, and make a table of it."""
    flags, key = f"{listed(measured)} --collective {','.join(names)}", ("collective", "size_bytes")
    mpis = on_mpis(flags, *key, but="Open MPI")
    ours = times(bench(f"{flags} --backend cpu {own_flags}"), *key)
    lead = least_lead(interleave({OURS: ours, **mpis}, launches), mpis, OURS)
    leads = {name: {size: lead[name, size] for size in measured} for name in names}
    _table_by_size(report, {f"`{name}`": by_size for name, by_size in leads.items()})
    return leads


def others(report: Report, launches: int) -> None:
    leads = _leads_by_collective(report, launches, OTHERS, sizes(report, 64, 64 * MIB))
    for name in ("reduce", "allgather", "reduce_scatter"):
        _hold_leads(report, f"`{name}`, the best MPI ÷ `cpu`", leads[name].values(), 0.9, 1.3)
    mean = statistics.geometric_mean(leads["alltoall"].values())
    report.hold("`alltoall`, the best MPI ÷ `cpu`, geometric mean", mean, 1.3)


def shared(report: Report, launches: int) -> None:
    names, measured = ("broadcast", "allgather", "alltoall"), sizes(report, 64 * KIB)
    leads = _leads_by_collective(report, launches, names, measured, "--buffers resident")
    for name, by_size in leads.items():
        _hold_leads(report, f"`{name}`, the best MPI ÷ `cpu`", by_size.values(), 1, 1.5)


def alltoallv(report: Report, launches: int) -> None:
    measured = sizes(report, KIB, 64 * MIB)
    flags = f"{listed(measured)} --skew 3"
    ours = times(bench(f"{flags} --backend cpu"), "size_bytes")
    us = interleave({OURS: ours, **on_mpis(flags, "size_bytes", but="Open MPI")}, launches)
    lead = least_lead(us, us.keys() - {OURS}, OURS)
    _table_by_size(report, us | {"Best MPI ÷ `cpu`": lead})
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
        "share of a bfloat16 sum's elements that are rounded only once, on 8 ranks", share, 1
    )
