"""The mpirun command that starts a job."""

import os
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from allreduce_bench.errors import BadInput
from allreduce_bench.frameworks.mpi_library import INSTALL_MPI, find_program
from allreduce_bench.job.hostfile import Host, format_hostfile

# Open MPI passes only its own variables to other hosts unless told.
_FORWARDED = ("NCCL_", "HOROVOD_", "UCX_", "FI_", "TF_", "MPI4PY_", "MALLOC_", "PYTHONPATH")
_FORWARDED_PATHS = ("PATH", "LD_LIBRARY_PATH")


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
        for name in sorted(os.environ):
            if name.startswith(_FORWARDED) or name in _FORWARDED_PATHS:
                words += ["-x", name]
        return words
