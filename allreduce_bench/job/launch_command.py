"""The base classes for a launcher that we start ourselves, and the handling of its process."""

import ctypes
import os
import signal
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen, TimeoutExpired
from typing import ClassVar, NamedTuple

import psutil

from allreduce_bench.frameworks.mpi_library import path_with_interpreter_first
from allreduce_bench.host.names import naming_variable
from allreduce_bench.job.hostfile import Host

_PR_SET_PDEATHSIG = 1
# Open MPI removes these only when it exits cleanly.
_OPEN_MPI_SHM_FILES = ("/dev/shm/vader_segment.", "/dev/shm/sm_segment.", "/dev/shm/osc_sm.")


class LostRank(NamedTuple):
    rank: int
    signal: str | None  # the number of the signal that killed it, if one did


class LauncherMessages(ABC):
    """A launcher's own output. It is held back, since the ranks often explain a failure better."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.is_writing_to_stdout = False  # Once true, stdout holds no more output of the ranks.

    @abstractmethod
    def capture(self, line: str, is_stdout: bool) -> bool:
        """Keep the line if the launcher itself wrote it, and return whether it did."""

    @abstractmethod
    def lost_rank(self, ranks_by_pid: Mapping[int, int]) -> LostRank | None:
        """Return the rank that died, if the messages name exactly one."""


@dataclass(frozen=True)
class LaunchCommand(ABC):
    """A launcher, such as mpirun, with the hosts and variables to start the ranks with."""

    name: ClassVar[str]
    messages_type: ClassVar[type[LauncherMessages]]

    hosts: Sequence[Host] = ()
    # These override our own environment. An empty value unsets a variable.
    variables: Mapping[str, str] = field(default_factory=dict, kw_only=True)
    # All the nodes of the Slurm allocation that the hosts belong to, if they do.
    allocated: Sequence[Host] = field(default=(), kw_only=True)
    local_slots: int = field(default=0, kw_only=True)  # those that Slurm gave us on this host alone

    @property
    def slots(self) -> int:
        """The slots of all hosts together, or 0 if nobody has said how many there are."""
        return sum(host.slots for host in self.hosts) or self.local_slots

    def check_slots(self, ranks: int) -> None:  # noqa: B027
        """Refuse more ranks than the hosts have slots."""

    @abstractmethod
    def command(self, ranks: int, program: Sequence[str], folder: Path) -> list[str]:
        """Return the whole command line, and write any files that it needs into `folder`."""

    def forwarding_commands(self, names: Iterable[str]) -> list[str]:
        """Return the shell commands that make this launcher pass these variables to all ranks."""
        return []

    def environment(self) -> dict[str, str]:
        """Return the environment variables to start the launcher with."""
        inherited = dict(os.environ)
        if self.allocated:
            # Open MPI would cut each host's slots down to Slurm's count of its tasks.
            slots = {host.name: host.slots for host in (*self.allocated, *self.hosts)}
            inherited["SLURM_TASKS_PER_NODE"] = ",".join(map(str, slots.values()))
            inherited["SLURM_OVERLAP"] = "1"  # or its step would wait for the one that we run in
        else:
            inherited |= naming_variable(tuple(host.name for host in self.hosts))
        if not self.hosts:  # mpirun would go through Slurm, which in a prolog has no tasks to give.
            inherited = {
                name: value for name, value in inherited.items() if not name.startswith("SLURM")
            }
        merged = {**inherited, "PATH": path_with_interpreter_first(), **self.variables}
        return {key: value for key, value in merged.items() if value or key not in self.variables}

    @contextmanager
    def start(self, ranks: int, program: Sequence[str]) -> Iterator[Popen[bytes]]:
        """Start the launcher and yield its process. On exit, end it and all its children."""
        prctl = ctypes.CDLL(None).prctl

        def set_up_signals() -> None:
            # If we are killed with SIGKILL, the launcher still gets a SIGTERM and ends the job.
            prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM))
            # Only we handle Ctrl-C: on a second signal, mpirun would exit without cleaning up.
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])

        with tempfile.TemporaryDirectory() as folder:
            command, env = self.command(ranks, program, Path(folder)), self.environment()
            with Popen(
                command, env=env, stdin=DEVNULL, stdout=PIPE, stderr=PIPE, preexec_fn=set_up_signals
            ) as process:
                try:
                    yield process
                finally:
                    _end_launcher(process)


def _end_launcher(process: Popen[bytes]) -> None:
    """End a launcher that does not exit by itself, with its children and its files in /dev/shm."""
    with suppress(TimeoutExpired, KeyboardInterrupt):
        process.wait(0.3)
        return
    children, shm_files = _children_and_shm_files(process.pid)
    process.terminate()  # Unlike SIGKILL, this lets it end the ranks on other hosts.
    with suppress(TimeoutExpired, KeyboardInterrupt):
        process.wait(4)
    process.kill()
    for child in children:
        with suppress(psutil.Error):
            child.kill()
    process.wait()
    for path in shm_files:
        path.unlink(missing_ok=True)


def _children_and_shm_files(pid: int) -> tuple[list[psutil.Process], set[Path]]:
    """Return a process's descendants, and the Open MPI files in /dev/shm that they have mapped."""
    while True:
        try:
            children, paths = psutil.Process(pid).children(recursive=True), set[str]()
            for child in children:
                with suppress(psutil.Error):
                    paths.update(mapping.path for mapping in child.memory_maps())
            return children, {Path(path) for path in paths if path.startswith(_OPEN_MPI_SHM_FILES)}
        except psutil.Error:
            return [], set()
        except KeyboardInterrupt:  # A second Ctrl-C must not stop the clean-up.
            continue
