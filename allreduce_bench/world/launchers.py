"""Which launcher started this process, as its environment tells."""

import os
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from allreduce_bench.host.limits import cpu_quota

GLOO = "horovodrun --gloo"
OPEN_MPI = "Open MPI's mpirun"
HYDRA = "MPICH's or Intel MPI's mpiexec"
SLURM = "srun"

# Innermost first: an mpirun inside a Slurm job inherits Slurm's variables.
_VARIABLES = (
    (GLOO, "HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_SIZE"),
    (OPEN_MPI, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    (HYDRA, "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),
    (SLURM, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", ""),
)
_END_IF_STILL_THERE = """
import psutil, sys
for mpirun in psutil.wait_procs([psutil.Process(int(sys.argv[1]))], timeout=8)[1]:
    for process in [*mpirun.children(), mpirun]:
        process.kill()
"""


@dataclass(frozen=True)
class Launcher:
    name: str
    rank: int
    size: int
    local_size: int = 1


NO_LAUNCHER = Launcher("no launcher", 0, 1)


def detect_launcher() -> Launcher | None:
    for name, *variables in _VARIABLES:
        rank, size, local_size = (os.environ.get(variable, "") for variable in variables)
        if rank.isdecimal() and size.isdecimal():
            if name == SLURM and size == "1":
                return None  # an interactive shell in an allocation, from which we may launch
            return Launcher(name, int(rank), int(size), int(local_size or 1))
    return None


def launcher_cores() -> set[int]:
    """The cores that the launcher could use here, before it bound this rank to some."""
    own = os.sched_getaffinity(0)
    try:
        return own | os.sched_getaffinity(os.getppid())
    except OSError:
        return own


def yield_if_oversubscribed(launcher: Launcher) -> None:
    """Before MPI starts: with more ranks than cores, spinning makes a call take milliseconds."""
    if launcher.local_size > min(len(launcher_cores()), cpu_quota()):
        os.environ.setdefault("OMPI_MCA_mpi_yield_when_idle", "1")
        os.environ.setdefault("MPIR_CVAR_ENABLE_HEAVY_YIELD", "1")


def _is_mpirun(process: psutil.Process) -> bool:
    """By the start of its name: there are mpiexec.hydra and orterun_wrapper too."""
    return process.name().startswith(("mpirun", "mpiexec", "orterun", "prterun"))


def make_sure_mpirun_ends() -> None:
    """With its ranks gone, mpirun still waits for ever for a host that it cannot reach."""
    with suppress(OSError, psutil.Error, StopIteration):
        mpirun = next(p for p in psutil.Process().parents() if _is_mpirun(p))
        subprocess.Popen(
            [sys.executable, "-c", _END_IF_STILL_THERE, str(mpirun.pid)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # mpirun kills this rank's process group
        )


def shows_on_terminal(launcher: Launcher) -> bool:
    """Whether this rank's stderr reaches a terminal untagged. A rank's own isatty cannot tell."""
    if launcher is NO_LAUNCHER:
        return os.isatty(2)
    try:
        parent = psutil.Process().parent()
        return bool(
            parent
            and _is_mpirun(parent)
            and not any("tag" in word or "timestamp" in word for word in parent.cmdline())
            and str(Path(f"/proc/{parent.pid}/fd/2").readlink()).startswith("/dev/pts/")
        )
    except (OSError, psutil.Error):
        return False
