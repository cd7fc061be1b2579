"""Compare the 2-rank figures of `cpu` with those of an earlier commit. Exits 1 if one is slower."""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from allreduce_bench.results.console import format_table
from benchmarks.harness import (
    OPEN_MPI,
    ROOT,
    Contestant,
    bench,
    interleave,
    launch,
    printed,
    ratio,
    times,
)
from benchmarks.library import OTHERS, TORCHRUN

MAX_SLOWDOWN = 1.05
SIZES = [4 << shift for shift in range(0, 27, 2)]
FLAGS = {
    "sweep": "--sizes 4:256M:x4",
    "in_place": "--sizes 4:256M:x4 --in-place",
    "resident": "--sizes 1M:256M:x4 --buffers resident",
    "rotated": "--sizes 4:256M:x4 --rotate",
    "others": f"--sizes 64:64M:x4 --collective {','.join(OTHERS)},barrier",
    "alltoallv": "--sizes 1K:64M:x4 --skew 3",
    "fused": "--model ResNet50 --fuse",
    "unfused": "--model ResNet50",
}
PROGRAMS = {
    "python": [
        OPEN_MPI / "mpirun",
        "-np",
        2,
        sys.executable,
        "-m",
        "benchmarks.programs.from_python",
        *SIZES,
    ],
    "torch": [*TORCHRUN, "-m", "benchmarks.programs.from_torch", *SIZES],
    "ddp": [*TORCHRUN, "-m", "benchmarks.programs.from_torch"],
}


def contestant(table: str, tree: Path) -> Contestant:
    in_tree = ["env", "-C", tree, f"PYTHONPATH={tree}"]
    if table in FLAGS:
        return times(
            [*in_tree, *bench(f"--backend cpu {FLAGS[table]}")], "collective", "size_bytes"
        )
    every = printed([*in_tree, *PROGRAMS[table]], OMP_NUM_THREADS="1")
    return lambda: {key: us for key, us in every().items() if key[0] == "ours"}


parser = argparse.ArgumentParser(prog="python -m benchmarks.revision", description=__doc__)
parser.add_argument("commit")
parser.add_argument("tables", nargs="*", default=[*FLAGS, *PROGRAMS], help="default: %(default)s")
parser.add_argument("--launches", type=int, default=21, help="of each commit")
args = parser.parse_args()

slower = 0
with tempfile.TemporaryDirectory() as folder:
    launch(["git", "archive", "--output", f"{folder}/tree.tar", args.commit])
    launch(["tar", "-C", folder, "-xf", f"{folder}/tree.tar"])
    launch(["env", "-C", folder, sys.executable, "setup.py", "build_ext", "--inplace"])
    for table in args.tables:
        trees = {"then": Path(folder), "now": ROOT}
        then, now = interleave(
            {n: contestant(table, tree) for n, tree in trees.items()}, args.launches
        ).values()
        ratios = {key: ratio(now[key], then[key]) for key in now}
        slower += sum(found > MAX_SLOWDOWN for found in ratios.values())
        rows = [
            [" ".join(map(str, k)), f"{then[k]:.4g}", f"{now[k]:.4g}", f"{r:.3f}"]
            for k, r in ratios.items()
        ]
        print("", *format_table([table, "Then (us)", "Now (us)", "Now ÷ then"], rows), sep="\n")
        print(f"geometric mean {statistics.geometric_mean(ratios.values()):.3f}", flush=True)
print(f"\n{slower} figures are more than {MAX_SLOWDOWN} times as slow")
sys.exit(bool(slower))
