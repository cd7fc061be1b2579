"""The mpirun that starts a job: its command line, and its process."""

import ctypes
import os
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import psutil

from allreduce_bench.errors import BadInput
from allreduce_bench.frameworks.mpi_library import (
    INSTALL_MPI,
    find_program,
    path_with_interpreter_first,
)
from allreduce_bench.host import variables
from allreduce_bench.job.hostfile import Host, format_hostfile

_PR_SET_PDEATHSIG = 1
_OPEN_MPI_SEGMENTS = ("/dev/shm/vader_segment.", "/dev/shm/sm_segment.", "/dev/shm/osc_sm.")


@dataclass(frozen=True)
class Mpirun:
    hosts: Sequence[Host] = ()
    extra_arguments: Sequence[str] = ()
    oversubscribe: bool = False
    bind: bool = True

    @cached_property
    def program(self) -> str:
        if found := find_program("mpirun", "mpiexec"):
            return found
        raise BadInput(f"there is no mpirun beside Python or on PATH. {INSTALL_MPI}")

    @cached_property
    def is_open_mpi(self) -> bool:
        answer = subprocess.run([self.program, "--version"], capture_output=True, text=True)
        return any(name in answer.stdout + answer.stderr for name in ("Open MPI", "OpenRTE"))

    def check_slots(self, ranks: int) -> None:
        if not self.hosts:
            return
        slots = sum(host.slots for host in self.hosts)
        asked = self.oversubscribe or any("oversubscribe" in a for a in self.extra_arguments)
        if ranks > slots and not asked:
            raise BadInput(
                f"-np {ranks} is more than the {slots} slots of the hosts given. Lower -np, add "
                "hosts or slots, or pass --oversubscribe"
            )

    def command(self, ranks: int, program: Sequence[str], folder: Path) -> list[str]:
        """The whole command line. A clean hostfile for it is written into `folder`."""
        words = [self.program, "-np", str(ranks)]
        if self.hosts:
            hostfile = folder / "hostfile"
            dialect = "openmpi" if self.is_open_mpi else "mpich"
            hostfile.write_text(format_hostfile(self.hosts, dialect))
            words += ["--hostfile" if self.is_open_mpi else "-f", str(hostfile)]
        if self.is_open_mpi:
            words += self._open_mpi_arguments(ranks)
        return [*words, *self.extra_arguments, *program]

    @contextmanager
    def started(self, ranks: int, program: Sequence[str]) -> Iterator["subprocess.Popen[bytes]"]:
        """Start mpirun, and leave none of its processes behind."""
        prctl = ctypes.CDLL(None).prctl

        def prepare_child() -> None:
            # If we are killed outright, mpirun is still told to end the job.
            prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM))
            # Ctrl-C reaches it through us alone. At a second signal it leaves without cleaning up.
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])

        with (
            tempfile.TemporaryDirectory() as folder,
            subprocess.Popen(
                self.command(ranks, program, Path(folder)),
                env={**os.environ, "PATH": path_with_interpreter_first()},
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

    def _open_mpi_arguments(self, ranks: int) -> list[str]:
        words = ["--allow-run-as-root"] if os.geteuid() == 0 else []
        given = " ".join(self.extra_arguments)
        if "oversubscribe" not in given and (self.oversubscribe or not self.hosts):
            words.append("--oversubscribe")
        # mpirun's own binding ignores a taskset, and fails when ranks outnumber cores.
        cores = len(os.sched_getaffinity(0))
        is_confined = not self.hosts and (cores < (os.cpu_count() or 1) or ranks > cores)
        if "bind-to" not in given and (is_confined or not self.bind):
            words += ["--bind-to", "none"]
        for name in variables.forwarded(os.environ):
            words += ["-x", name]
        return words


def _end(process: "subprocess.Popen[bytes]") -> None:
    with suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
        process.wait(0.3)
        return
    family: list[psutil.Process] = []
    with suppress(psutil.Error):
        family = psutil.Process(process.pid).children(recursive=True)
    segments = _segments_of(family)
    process.terminate()  # lets mpirun end the ranks on other hosts
    with suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
        process.wait(4)
    process.kill()
    for member in family:
        with suppress(psutil.Error):
            member.kill()
    process.wait()
    for segment in segments:
        segment.unlink(missing_ok=True)


def _segments_of(family: Sequence[psutil.Process]) -> set[Path]:
    """Open MPI's files in /dev/shm, which only a clean exit removes."""
    paths: set[str] = set()
    for member in family:
        with suppress(psutil.Error):
            paths.update(mapping.path for mapping in member.memory_maps())
    return {Path(path) for path in paths if path.startswith(_OPEN_MPI_SEGMENTS)}
