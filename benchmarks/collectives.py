"""All-reduce on one host, at 2 ranks."""

import json
import statistics
import struct
import tempfile
from functools import partial
from pathlib import Path

from allreduce_bench.units import KIB, MIB, format_bytes
from benchmarks.harness import (
    INTEL_MPI,
    MPICH,
    OPEN_MPI,
    PINNED,
    ROOT,
    TUNED_MALLOC,
    Figures,
    Median,
    bench,
    interleave,
    launch,
    printed,
    ratio,
    rows_of,
    times,
)
from benchmarks.report import Report


def build_plain_loop(programs: Path, binary: Path) -> Path:
    launch([programs / "mpicc", "-O2", ROOT / "benchmarks/programs/plain_loop.c", "-o", binary])
    return binary


def plain_c(report: Report, launches: int) -> None:
    sizes = [4 << shift for shift in range(25)]
    libraries = {"Open MPI": OPEN_MPI, "MPICH": MPICH}
    with tempfile.TemporaryDirectory() as folder:
        contestants = {}
        for name, programs in libraries.items():
            binary = build_plain_loop(programs, Path(folder, name))
            command = [programs / "mpirun", "-np", 2, "--bind-to", "core", binary, *sizes]
            contestants[name, "C"] = printed(command)
            ours = bench(f"--sizes 4:64M --backend mpi {PINNED}", programs)
            contestants[name, "ours"] = times(ours, "size_bytes")
        us = interleave(contestants, launches)
    ratios = {
        name: [ratio(us[name, "ours"][size], us[name, "C"][size]) for size in sizes]
        for name in libraries
    }
    report.table(
        ["mpi / plain C", *ratios], zip(map(format_bytes, sizes), *ratios.values(), strict=True)
    )
    for name, found in ratios.items():
        what = f"`mpi` ÷ a C loop on {name}"
        report.hold(f"{what}, geometric mean", statistics.geometric_mean(found), 0.95, 1.05)
        report.hold(f"{what}, lowest", min(found), 0.75, 1.33)
        report.hold(f"{what}, highest", max(found), 0.75, 1.33)


def gradients(report: Report, launches: int) -> None:
    contestants = {}
    for packing, flag in (("fused", "--fuse"), ("unfused", "")):
        model = f"--model ResNet50 {flag} --backend"
        unpinned = [*bench(f"{model} tensorflow,horovod"), "--mpi-args=--bind-to none"]
        gloo = [*bench(f"{model} torch-gloo --in-place"), "--mpi-args=--bind-to none"]
        contestants |= {
            f"{packing} MPICH": times(bench(f"{model} mpi {PINNED}", MPICH), "backend"),
            f"{packing} Intel": times(
                bench(f"{model} mpi", INTEL_MPI), "backend", I_MPI_FABRICS="shm"
            ),
            f"{packing} ours": times(bench(f"{model} mpi,cpu"), "backend"),
            f"{packing} resident": times(bench(f"{model} cpu --buffers resident"), "backend"),
            f"{packing} tuned": times(bench(f"{model} mpi"), "backend", **TUNED_MALLOC),
            f"{packing} graph": times(unpinned, "backend"),
            f"{packing} Gloo": times(gloo, "backend"),
        }
    medians = interleave(contestants, launches)

    def figures(packing: str) -> dict[str, Median]:
        return {
            "`cpu`": medians[f"{packing} ours"]["cpu"],
            "`cpu` resident": medians[f"{packing} resident"]["cpu"],
            "Open MPI": medians[f"{packing} ours"]["mpi"],
            "MPICH": medians[f"{packing} MPICH"]["mpi"],
            "Intel MPI": medians[f"{packing} Intel"]["mpi"],
            "Horovod": medians[f"{packing} graph"]["horovod"],
            "PyTorch Gloo": medians[f"{packing} Gloo"]["torch-gloo"],
            "TensorFlow": medians[f"{packing} graph"]["tensorflow"],
            "tuned Open MPI": medians[f"{packing} tuned"]["mpi"],
        }

    fused, unfused = figures("fused"), figures("unfused")
    report.table(
        ["ResNet50", "Fused (ms)", "Unfused (ms)"],
        ([n, fused[n] / 1e3, unfused[n] / 1e3] for n in fused),
    )
    peers = [name for name in fused if "cpu" not in name]
    for packing, us, rivals, ours, least in (
        ("fused", fused, ["Open MPI"], "`cpu`", 3),
        ("unfused", unfused, peers, "`cpu` resident", 1.8),
    ):
        lead, best = min((ratio(us[name], us[ours]), name) for name in rivals)
        rival = f"best peer ({best})" if rivals is peers else best
        report.hold(f"{packing}, {rival} ÷ {ours}", lead, least)


def halves(report: Report, launches: int) -> None:
    sizes = [4 << shift for shift in range(0, 25, 4)]
    command = bench("--backend cpu --dtype float32,float16,bfloat16 --sizes 4:64M:x16")
    us = interleave({"cpu": times(command, "dtype", "size_bytes")}, launches)["cpu"]
    ratios = {
        dtype: [ratio(us[dtype, size], us["float32", size]) for size in sizes]
        for dtype in ("float16", "bfloat16")
    }
    report.table(
        ["time / float32", *map(format_bytes, sizes)],
        ([name, *row] for name, row in ratios.items()),
    )
    for dtype, row in ratios.items():
        report.hold(f"{dtype} ÷ float32 for the same bytes, highest", max(row), most=2)


def growth(report: Report, launches: int) -> None:
    def costs(arguments: str) -> Figures:
        (row,), finished = rows_of(bench(f"--steps 7 --warmup-steps 2 {arguments}"))
        return {
            "step time": float(row["time_us"]) / 1e6,
            "run time": finished.seconds,
            "peak memory": finished.peak_bytes / 1e6,
        }

    with tempfile.TemporaryDirectory() as folder:
        runs = {
            "64 MiB": "--backend cpu --sizes 64M",
            "640 MiB": "--backend cpu --sizes 640M",
            "1,000 tensors": f"--backend cpu --model {_empty_model(Path(folder), 1000)}",
            "10,000 tensors": f"--backend cpu --model {_empty_model(Path(folder), 10000)}",
            "mpi, 64 MiB": "--backend mpi --sizes 64M",
        }
        cost = interleave({name: partial(costs, words) for name, words in runs.items()}, launches)
    report.table(
        ["run", "step (s)", "run (s)", "peak (MB)"],
        ([name, *c.values()] for name, c in cost.items()),
    )
    for small, large in (("64 MiB", "640 MiB"), ("1,000 tensors", "10,000 tensors")):
        for kind in cost[small]:
            report.hold(
                f"{kind}, {large} ÷ {small}", ratio(cost[large][kind], cost[small][kind]), most=10
            )
    for name, size in (("64 MiB", 64 * MIB), ("640 MiB", 640 * MIB), ("mpi, 64 MiB", 64 * MIB)):
        allowance = 2 * size * 1.25 / 1e6 + 150
        report.hold(
            f"peak memory ÷ (buffers + 25% + 150 MB), {name}",
            cost[name]["peak memory"] / allowance,
            most=1,
        )


def _empty_model(folder: Path, tensors: int, size: int = 64 * KIB) -> Path:
    """A sparse .safetensors file; only its header is ever read."""
    entries = {
        f"t{i}": {"dtype": "F32", "shape": [size // 4], "data_offsets": [i * size, (i + 1) * size]}
        for i in range(tensors)
    }
    header, path = json.dumps(entries).encode(), folder / f"{tensors}.safetensors"
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.truncate(8 + len(header) + tensors * size)
    return path
