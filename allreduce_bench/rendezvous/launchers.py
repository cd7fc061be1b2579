"""The launchers that we know, and which of them started this process."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from allreduce_bench.errors import BadInput
from allreduce_bench.frameworks.mpi_library import mpi_missing


@dataclass(frozen=True)
class Launcher:
    name: str
    # The variables in which it tells each process its place.
    rank_variable: str = ""
    size_variable: str = ""  # empty if it does not say; `size` is then the least it can be
    local_size_variable: str = ""
    marker_variable: str = ""  # must be set too
    # What the ranks talk through. Where that is not MPI, the backend to use and the way to get MPI.
    transport: Literal["mpi", "horovod", "torch"] = "mpi"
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


_TORCHRUN = Launcher(
    "torchrun",
    "RANK",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "TORCHELASTIC_RUN_ID",
    transport="torch",
    own_backend="torch",
    to_get_mpi="Start the job with an MPI library's mpirun",
)
_LIKE_TORCHRUN = replace(
    _TORCHRUN, name="the launcher that set RANK", marker_variable="MASTER_ADDR", least_size=2
)
_SRUN = Launcher("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", least_size=2)
_SRUN_WITH_PMI = replace(
    _SRUN, rank_variable="PMI_RANK", size_variable="PMI_SIZE", marker_variable="SLURM_PROCID"
)
_PALS = Launcher("Cray's mpiexec", "PALS_RANKID", "", "PALS_LOCAL_SIZE")
# Innermost first: torchrun inside mpirun inside a Slurm job inherits the variables of both.
LAUNCHERS = (
    _TORCHRUN,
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
    Launcher(
        "MPICH's or Intel MPI's mpiexec",
        "PMI_RANK",
        "PMI_SIZE",
        "MPI_LOCALNRANKS",
        "MPI_LOCALNRANKS",
    ),
    replace(_PALS, size_variable="PMI_SIZE"),
    _PALS,
    _SRUN_WITH_PMI,
    Launcher("the launcher that set PMI_RANK", "PMI_RANK", "PMI_SIZE", least_size=2),
    _SRUN,
    _LIKE_TORCHRUN,
)
NO_LAUNCHER = Launcher("no launcher")

# What other launchers set, beside a pair of NAME_RANK and NAME_SIZE.
_OTHER_PAIRS = {"RANK": "WORLD_SIZE", "FLUX_TASK_RANK": "FLUX_JOB_SIZE", "MP_CHILD": "MP_PROCS"}
_RANKS_WITH_NO_SIZE = ("PMIX_RANK", "ALPS_APP_PE")


def detect_launcher() -> Launcher | None:
    """None if we may start the ranks. Refuses where that would start a job from each process."""
    found = [placed for launcher in LAUNCHERS if (placed := _placed(launcher))]
    if _is_in_an_srun_shell():
        # The shell's own variables describe the allocation, not this process.
        return next((one for one in found if one.local_size_variable and not _is_loose(one)), None)
    if not found:
        _refuse_unknown_launcher()
        return None
    innermost, last = found[0], found[-1]
    agree = (innermost.rank, innermost.size) == (last.rank, last.size)
    if innermost.transport == "mpi" and _is_loose(last) and agree:
        # Job scripts and container hooks set RANK from the outer launcher's variables.
        starts_no_mpi = innermost.rank_variable == "SLURM_PROCID" and "PMIX_RANK" not in os.environ
        if starts_no_mpi or mpi_missing():
            return replace(last, name=innermost.name, to_get_mpi=_how_to_get_mpi(starts_no_mpi))
    return innermost


def _is_loose(launcher: Launcher) -> bool:
    return launcher.name == _LIKE_TORCHRUN.name


def _how_to_get_mpi(starts_no_mpi: bool) -> str:
    return "Pass it --mpi=pmix" if starts_no_mpi else "Load its MPI library's module"


def _number(variable: str) -> int | None:
    value = os.environ.get(variable, "").strip()
    return int(value) if value.isdecimal() else None


def _placed(launcher: Launcher) -> Launcher | None:
    rank, local_size = _number(launcher.rank_variable), _number(launcher.local_size_variable) or 1
    if rank is None or (launcher.marker_variable and not os.environ.get(launcher.marker_variable)):
        return None
    size = _number(launcher.size_variable) if launcher.size_variable else max(rank + 1, local_size)
    if size is None or size < launcher.least_size:
        return None
    return replace(launcher, rank=rank, size=size, local_size=local_size)


def _is_in_an_srun_shell() -> bool:
    """The tasks of an srun typed in that shell inherit its variable, but have no terminal."""
    if "SLURM_PTY_PORT" not in os.environ or _number("SLURM_PROCID"):
        return False
    import psutil

    process = psutil.Process()
    is_a_task = any(parent.name().startswith("slurmstepd") for parent in process.parents())
    return bool(process.terminal()) or not is_a_task


def _refuse_unknown_launcher() -> None:
    for signs in _signs_of_several_processes():
        values = " and ".join(f"{name}={os.environ[name]}" for name in signs)
        raise BadInput(
            f"by {values}, a launcher that we do not know has started this process as one of "
            "several, and each would measure a job of its own. Use mpirun, srun or torchrun, or "
            "set RANK, WORLD_SIZE and MASTER_ADDR for each process. If no launcher did, unset "
            f"{signs[0]}"
        )


def _signs_of_several_processes() -> Iterator[tuple[str, ...]]:
    stems = [name.removesuffix("RANK") for name in os.environ if name.endswith("_RANK")]
    pairs = [(f"{stem}RANK", stem + size) for stem in stems for size in ("SIZE", "WORLD_SIZE")]
    for rank_variable, size_variable in (*_OTHER_PAIRS.items(), *pairs):
        if _number(rank_variable) is not None and (_number(size_variable) or 0) > 1:
            yield rank_variable, size_variable
    if "SLURM_STEP_NUM_TASKS" not in os.environ:  # else it is srun's one task
        yield from ((name,) for name in _RANKS_WITH_NO_SIZE if _number(name) is not None)
