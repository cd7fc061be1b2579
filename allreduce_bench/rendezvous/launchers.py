"""The launchers that we know, and which of them started this process."""

import os
from dataclasses import dataclass, replace
from typing import Literal

from allreduce_bench.errors import BadInput
from allreduce_bench.frameworks.loading import torch_missing
from allreduce_bench.frameworks.mpi_library import mpi_missing


@dataclass(frozen=True)
class Launcher:
    """A program that starts ranks, and the environment variables by which we recognise it."""

    name: str
    rank_variable: str = ""
    size_variable: str = ""  # empty if it has none; `size` is then a lower bound
    local_size_variable: str = ""
    marker_variable: str = ""  # must be set too, to any value
    transport: Literal["mpi", "horovod", "torch"] = "mpi"
    own_backend: str | None = None  # the default backend, if the transport is not MPI
    how_to_get_mpi: str = ""
    min_size: int = 1  # with fewer processes it started a shell, from which we may launch
    # These are read from the variables, when the launcher is detected.
    rank: int = 0
    size: int = 1
    local_size: int = 1

    @property
    def is_srun(self) -> bool:
        return self.name == "srun"

    @property
    def spans_hosts(self) -> bool:
        """Whether the variables suggest several hosts. Once ranks have joined, ask the World."""
        return self.local_size < self.size


_TORCHRUN = Launcher(
    "torchrun",
    "RANK",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "TORCHELASTIC_RUN_ID",
    transport="torch",
    own_backend="torch",
    how_to_get_mpi="Start the job with an MPI library's mpirun",
)
_LIKE_TORCHRUN = replace(
    _TORCHRUN, name="the launcher that set RANK", marker_variable="MASTER_ADDR", min_size=2
)
OUR_SRUN_MARK = "ALLREDUCE_BENCH_SRUN"  # set when we start srun, whose only task is then a rank too
_SRUN = Launcher("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", min_size=2)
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
        how_to_get_mpi="Leave out --gloo",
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
    Launcher("the launcher that set PMI_RANK", "PMI_RANK", "PMI_SIZE", min_size=2),
    _SRUN,
    replace(_SRUN, marker_variable=OUR_SRUN_MARK, min_size=1),
    _LIKE_TORCHRUN,
)
SRUN_MPI_ADVICE = "Pass srun --mpi=pmix for Open MPI, or --mpi=pmi2 for MPICH and Intel MPI"
_LOAD_MPI = "Load its MPI library's module"
NO_LAUNCHER = Launcher("no launcher")

# The variables of launchers that we do not support, other than NAME_RANK with NAME_SIZE.
_OTHER_PAIRS = {"RANK": "WORLD_SIZE", "FLUX_TASK_RANK": "FLUX_JOB_SIZE", "MP_CHILD": "MP_PROCS"}
_RANKS_WITH_NO_SIZE = ("PMIX_RANK", "ALPS_APP_PE")


def detect_launcher() -> Launcher | None:
    """Return the launcher that started this process, or None if we may start the ranks.

    Raises BadInput under an unknown launcher, where each process would start a job of its own.
    """
    found = [*filter(None, map(_read_variables, LAUNCHERS))]
    generic = next((one for one in found if one.name == _LIKE_TORCHRUN.name), None)
    if _is_in_an_srun_shell():
        # The shell's own variables describe the allocation, not this process.
        return next((one for one in found if one.local_size_variable and one != generic), None)
    if not found:
        _refuse_unknown_launcher()
        return None
    inner = found[0]
    agree = generic and (inner.rank, inner.size) == (generic.rank, generic.size)
    if generic and agree and inner.transport == "mpi":
        # Job scripts and container hooks set RANK from the outer launcher's variables.
        starts_no_mpi = inner.rank_variable == "SLURM_PROCID" and "PMIX_RANK" not in os.environ
        if starts_no_mpi or mpi_missing():
            remedy = SRUN_MPI_ADVICE if starts_no_mpi else _LOAD_MPI
            return replace(generic, name=inner.name, how_to_get_mpi=remedy)
    if inner.is_srun and mpi_missing() and not torch_missing():
        return replace(inner, transport="torch", own_backend="torch", how_to_get_mpi=_LOAD_MPI)
    return inner


def _env_int(variable: str) -> int | None:
    value = os.environ.get(variable, "").strip()
    return int(value) if value.isdecimal() else None


def _read_variables(launcher: Launcher) -> Launcher | None:
    """Return the launcher with this process's rank and sizes, or None if they are not set."""
    rank, local = _env_int(launcher.rank_variable), _env_int(launcher.local_size_variable) or 1
    if rank is None or (launcher.marker_variable and not os.environ.get(launcher.marker_variable)):
        return None
    size = _env_int(launcher.size_variable) if launcher.size_variable else max(rank + 1, local)
    if size is None or size < launcher.min_size:
        return None
    return replace(launcher, rank=rank, size=size, local_size=local)


def _is_in_an_srun_shell() -> bool:
    # The tasks of an srun typed in that shell inherit its variable, but have no terminal.
    if "SLURM_PTY_PORT" not in os.environ or _env_int("SLURM_PROCID"):
        return False
    import psutil

    process = psutil.Process()
    is_a_task = any(parent.name().startswith("slurmstepd") for parent in process.parents())
    return bool(process.terminal()) or not is_a_task


def _refuse_unknown_launcher() -> None:
    """Raise BadInput if some variables suggest that this process is one rank of several."""
    stems = [name.removesuffix("RANK") for name in os.environ if name.endswith("_RANK")]
    pairs = [(f"{stem}RANK", stem + size) for stem in stems for size in ("SIZE", "WORLD_SIZE")]
    found = [[*pair] for pair in (*_OTHER_PAIRS.items(), *pairs) if (_env_int(pair[1]) or 0) > 1]
    if "SLURM_STEP_NUM_TASKS" not in os.environ:  # if it is set, this is srun's only task
        found += [[name] for name in _RANKS_WITH_NO_SIZE]
    if names := next((names for names in found if _env_int(names[0]) is not None), None):
        values = " and ".join(f"{name}={os.environ[name]}" for name in names)
        raise BadInput(
            f"judging by {values}, a launcher that we do not know started this process as one of "
            "several, and each would measure a job of its own. Use mpirun, srun or torchrun, or "
            "set RANK, WORLD_SIZE and MASTER_ADDR for each process. If no launcher started it, "
            f"unset {names[0]}"
        )
