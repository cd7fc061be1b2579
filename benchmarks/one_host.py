"""`accept` on one host: how busy a burn-in keeps it, and how long a prolog's check takes."""

import re
import sys
import tempfile

from benchmarks.harness import Contestant, Figures, bench, interleave, launch
from benchmarks.report import Report
from tests.support.running import STAND_IN_GPU

SECONDS = 20
# With this much memory, the stand-in's largest size is that of `cpu`.
ON_STAND_IN = STAND_IN_GPU | {"STAND_IN_MEMORY_MIB": "1280"}


def burn_in(report: Report, launches: int) -> None:
    contestants = {"`cpu`": _accept("cpu"), "the stand-in for NCCL": _accept("nccl", **ON_STAND_IN)}
    for name, found in interleave(contestants, launches).items():
        report.hold(f"share of a burn-in inside collectives, on {name}", found["share"], 0.9)
        report.hold(
            f"its seconds ÷ `--duration`, on {name}", found["seconds"] / SECONDS, 0.95, 1.05
        )


def prolog(report: Report, launches: int) -> None:
    def quick() -> Figures:
        with tempfile.TemporaryDirectory() as folder:
            return {"seconds": launch(bench(f"accept --quick --out {folder}"), (1,)).seconds}

    seconds = interleave({"quick": quick}, launches)["quick"]["seconds"]
    report.hold("seconds of `accept --quick` on a host with no GPU", seconds, most=10)


def _accept(backend: str, **environment: str) -> Contestant:
    def figures() -> Figures:
        with tempfile.TemporaryDirectory() as folder:
            command = bench(
                f"accept -np 2 --backend {backend} --duration {SECONDS}s --out {folder}"
            )
            output = launch(command, (0, 1), **environment).output  # One host has no baseline.
        found = re.search(r"A burn-in of (\d+) s .* with (\d+)% of the time", output)
        if not found:
            sys.exit(f"the burn-in did not pass:\n{output}")
        return {"seconds": int(found[1]), "share": int(found[2]) / 100}

    return figures
