"""Interleaved launches, their medians, and their ratios."""

import csv
import os
import re
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from allreduce_bench.frameworks.mpi_library import path_with_interpreter_first

ROOT = Path(__file__).resolve().parent.parent
OPEN_MPI = Path(sys.executable).parent
MPICH = ROOT / ".venv-peers" / "bin"
INTEL_MPI = ROOT / ".venv-intel" / "bin"
DEEPSPEED = ROOT / ".venv-deepspeed" / "bin"
PINNED = "'--mpi-args=--bind-to core'"
# Keeps Open MPI's scratch buffer mapped between calls, instead of faulting it in on each.
TUNED_MALLOC = {"MALLOC_TRIM_THRESHOLD_": str(1 << 34), "MALLOC_MMAP_MAX_": "0"}
ENVIRONMENT = {
    **os.environ,
    "PATH": path_with_interpreter_first(),
    # Spares each launch a search for network hardware. Without any, Open MPI ends up on ob1 anyway.
    "OMPI_MCA_pml": "ob1",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
}

Figures = Mapping[Any, float]
Contestant = Callable[[], Figures]


@dataclass
class Launch:
    output: str
    seconds: float
    peak_bytes: int  # of the largest process


def launch(
    command: Sequence[object], exit_codes: Sequence[int] = (0,), **environment: str
) -> Launch:
    start = time.monotonic()
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            list(map(str, command)), stdout=log, stderr=log, cwd=ROOT, env=ENVIRONMENT | environment
        )
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        log.seek(0)
        if process.returncode not in exit_codes:
            sys.exit(f"{' '.join(map(str, command))} failed:\n{log.read()}")
        return Launch(log.read(), time.monotonic() - start, usage.ru_maxrss * 1024)


def rows_of(command: Sequence[object], **environment: str) -> tuple[list[dict[str, str]], Launch]:
    with tempfile.TemporaryDirectory() as folder:
        finished = launch([*command, "--csv", f"{folder}/rows.csv"], **environment)
        with Path(folder, "rows.csv").open() as file:
            rows = list(csv.DictReader(file))
    if any(row.get("status", "ok") != "ok" for row in rows):
        sys.exit(f"not every case was measured:\n{finished.output}")
    return rows, finished


def bench(arguments: str, programs: Path = OPEN_MPI) -> list[object]:
    return [programs / "python", "-m", "allreduce_bench", *shlex.split(arguments)]


def times(command: Sequence[object], *key: str, **environment: str) -> Contestant:
    """A contestant whose figures are `time_us`, keyed by these CSV columns."""

    def key_of(row: dict[str, str]) -> Hashable:
        values = tuple(int(row[name]) if row[name].isdecimal() else row[name] for name in key)
        return values if len(values) > 1 else values[0]

    return lambda: {
        key_of(row): float(row["time_us"]) for row in rows_of(command, **environment)[0]
    }


def printed(command: Sequence[object], **environment: str) -> Contestant:
    """A contestant that prints lines of `size microseconds`, each perhaps after a name."""

    def figures() -> Figures:
        lines = re.findall(r"^(\w+ )?(\d+) (\S+)$", launch(command, **environment).output, re.M)
        return {
            (name.strip(), int(size)) if name else int(size): float(us) for name, size, us in lines
        }

    return figures


class Median(float):
    """A figure's median over rounds, which remembers each round's."""

    rounds: list[float]

    @classmethod
    def of(cls, rounds: list[float]) -> "Median":
        median = cls(statistics.median(rounds))
        median.rounds = rounds
        return median


def ratio(a: Median, b: Median) -> float:
    """Taken within each round, since a virtual machine's speed shifts from minute to minute."""
    return statistics.median(x / y for x, y in zip(a.rounds, b.rounds, strict=True))


def interleave(
    contestants: Mapping[Any, Contestant], launches: int
) -> dict[Any, dict[Any, Median]]:
    """Rounds in which every contestant runs once. List those to be compared side by side."""
    seen: dict[str, dict[Any, list[float]]] = {name: defaultdict(list) for name in contestants}
    for round_ in range(launches):
        print(f"round {round_ + 1} of {launches}", file=sys.stderr)
        # Backwards every other round, so that going first favours nobody.
        for name in list(contestants)[:: -1 if round_ % 2 else 1]:
            for key, figure in contestants[name]().items():
                seen[name][key].append(figure)
    return {
        name: {key: Median.of(figures) for key, figures in by_key.items()}
        for name, by_key in seen.items()
    }
