"""The launcher that we start ourselves: its command line, its process, and its own words."""

import ctypes
import os
import signal
import subprocess
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, NamedTuple

import psutil

from allreduce_bench.frameworks.mpi_library import path_with_interpreter_first
from allreduce_bench.job.hostfile import Host

_PR_SET_PDEATHSIG = 1
_OPEN_MPI_SEGMENTS = ("/dev/shm/vader_segment.", "/dev/shm/sm_segment.", "/dev/shm/osc_sm.")


class LostRank(NamedTuple):
    rank: int
    signal: str | None


class Reports(ABC):
    """What a launcher says for itself, which is shown only if the ranks leave no better word."""

    def __init__(self) -> None:
        self.lines: list[str] = []

    @abstractmethod
    def take(self, line: str, is_stdout: bool) -> bool:
        """Keep the line if it is the launcher's, and say whether it was."""

    @property
    def has_taken_over_stdout(self) -> bool:
        return False

    @abstractmethod
    def lost_rank(self, ranks_by_pid: Mapping[int, int]) -> LostRank | None: ...


@dataclass(frozen=True)
class LaunchCommand(ABC):
    name: ClassVar[str]
    reports: ClassVar[type[Reports]]

    hosts: Sequence[Host] = ()
    # Variables for the ranks, over our own. An empty value unsets one.
    settings: Mapping[str, str] = field(default_factory=dict, kw_only=True)

    @property
    def slots(self) -> int:
        """The slots of all hosts together, or 0 if no hosts were given."""
        return sum(host.slots for host in self.hosts)

    def check_slots(self, ranks: int) -> None:  # noqa: B027
        """Refuse more ranks than the hosts have room for."""

    @abstractmethod
    def command(self, ranks: int, program: Sequence[str], folder: Path) -> list[str]:
        """The whole command line. Files that it needs are written into `folder`."""

    def forwarding_commands(self, names: Iterable[str]) -> list[str]:
        """Return the shell commands that make this launcher pass these variables to all ranks."""
        return []

    def environment(self) -> dict[str, str]:
        merged = {**os.environ, "PATH": path_with_interpreter_first(), **self.settings}
        return {name: value for name, value in merged.items() if value or name not in self.settings}

    @contextmanager
    def started(self, ranks: int, program: Sequence[str]) -> Iterator["subprocess.Popen[bytes]"]:
        """Start the launcher, and leave none of its processes behind."""
        prctl = ctypes.CDLL(None).prctl

        def prepare_child() -> None:
            # If we are killed outright, it is still told to end the job.
            prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM))
            # Ctrl-C reaches it through us alone. At a second signal it leaves without cleaning up.
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])

        with (
            tempfile.TemporaryDirectory() as folder,
            subprocess.Popen(
                self.command(ranks, program, Path(folder)),
                env=self.environment(),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                preexec_fn=prepare_child,
            ) as process,
        ):
            try:
                yield process
            finally:
                _end(process)


def _end(process: "subprocess.Popen[bytes]") -> None:
    with suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
        process.wait(0.3)
        return
    family, segments = _belongings(process.pid)
    process.terminate()  # lets it end the ranks on other hosts
    with suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
        process.wait(4)
    process.kill()
    for member in family:
        with suppress(psutil.Error):
            member.kill()
    process.wait()
    for segment in segments:
        segment.unlink(missing_ok=True)


def _belongings(pid: int) -> tuple[list[psutil.Process], set[Path]]:
    while True:
        try:
            family = psutil.Process(pid).children(recursive=True)
            return family, _segments_of(family)
        except psutil.Error:
            return [], set()
        except KeyboardInterrupt:  # pressed again, while we are already ending
            continue


def _segments_of(family: Sequence[psutil.Process]) -> set[Path]:
    """Open MPI's files in /dev/shm, which only a clean exit removes."""
    paths: set[str] = set()
    for member in family:
        with suppress(psutil.Error):
            paths.update(mapping.path for mapping in member.memory_maps())
    return {Path(path) for path in paths if path.startswith(_OPEN_MPI_SEGMENTS)}
