"""The launchers that we know, and which of them started this process."""

import os
from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True)
class Launcher:
    name: str
    # The variables in which it tells each process its place.
    rank_variable: str = ""
    size_variable: str = ""
    local_size_variable: str = ""
    # What the ranks talk through. Where that is not MPI, the backend to use and the way to get MPI.
    transport: Literal["mpi", "horovod"] = "mpi"
    own_backend: str | None = None
    to_get_mpi: str = ""
    # With fewer processes it started an interactive shell, from which we may launch.
    least_size: int = 1
    # This process's place, once detected.
    rank: int = 0
    size: int = 1
    local_size: int = 1

    @property
    def spans_hosts(self) -> bool:
        """What can be told before the ranks have met. After that, ask the World."""
        return self.local_size < self.size


# Innermost first: an mpirun inside a Slurm job inherits Slurm's variables.
LAUNCHERS = (
    Launcher(
        "horovodrun --gloo",
        "HOROVOD_RANK",
        "HOROVOD_SIZE",
        "HOROVOD_LOCAL_SIZE",
        transport="horovod",
        own_backend="horovod",
        to_get_mpi="Leave out --gloo",
    ),
    Launcher(
        "Open MPI's mpirun",
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
    ),
    Launcher("MPICH's or Intel MPI's mpiexec", "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),
    Launcher("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", least_size=2),
)
NO_LAUNCHER = Launcher("no launcher")


def detect_launcher() -> Launcher | None:
    for launcher in LAUNCHERS:
        rank = os.environ.get(launcher.rank_variable, "")
        size = os.environ.get(launcher.size_variable, "")
        if rank.isdecimal() and size.isdecimal() and int(size) >= launcher.least_size:
            local_size = int(os.environ.get(launcher.local_size_variable) or 1)
            return replace(launcher, rank=int(rank), size=int(size), local_size=local_size)
    return None
