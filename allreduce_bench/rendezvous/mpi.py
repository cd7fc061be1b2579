"""Starting MPI in a process that a launcher started."""

import os
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from allreduce_bench.cases.yielding import YIELD_SETTINGS
from allreduce_bench.errors import BadInput
from allreduce_bench.frameworks import mpi_library
from allreduce_bench.host.cores import is_oversubscribed, ranks_on_same_machine
from allreduce_bench.host.facts import RankFacts, own_facts, thread_multiple_may_disable_ucx
from allreduce_bench.host.settings import own_settings
from allreduce_bench.rendezvous.launchers import SRUN_MPI_ADVICE, Launcher

if TYPE_CHECKING:
    from mpi4py import MPI


def start_launchers_mpi(
    launcher: Launcher, thread_level: str, prefers_threads: bool, needs_roll_call: bool = False
) -> "tuple[MPI.Intracomm, RankFacts]":
    """Start MPI, check that it sees all the launcher's ranks, and return them and our facts.

    Either flag raises `thread_level` to `multiple`, unless that could disable the fast network.
    """
    library = mpi_library.library_name()
    facts = own_facts(library)
    # With more ranks than cores, spinning makes a call take milliseconds.
    if is_oversubscribed([replace(facts, cores=facts.launcher_cores)] * launcher.local_size):
        os.environ.update(_unset_yield_settings(library))
    # Any level above `single` puts locks in every MPI call. A watchdog that can name a missing
    # rank is worth Open MPI's locks, but not MPICH's, which cost several times more.
    wants_threads = prefers_threads or (needs_roll_call and library.startswith("Open MPI"))
    if wants_threads and not thread_multiple_may_disable_ucx(facts):
        thread_level = "multiple"
    if launcher.is_srun and "PMIX_RANK" not in os.environ and _needs_pmix(library):
        raise BadInput(f"{library} cannot join the tasks of this srun. Pass srun --mpi=pmix")
    comm = mpi_library.start_mpi(thread_level)
    if comm.size < launcher.size and launcher.is_srun:
        raise BadInput(
            f"srun started {launcher.size} processes, but {library} sees {comm.size}. "
            f"{SRUN_MPI_ADVICE}. `srun --mpi=list` shows what there is"
        )
    if comm.size < launcher.size:
        raise BadInput(
            f"{launcher.name} started {launcher.size} processes, but {library} sees {comm.size}: "
            f"the launcher does not belong to {mpi_library.library_path()}. Use that library's "
            "own mpirun, or name the launcher's library in MPI4PY_LIBMPI"
        )
    return comm, _with_running_settings(facts)


def yield_if_cores_are_shared(facts: Sequence[RankFacts], rank: int) -> RankFacts:
    """Have MPI yield if this rank's machine has too few cores, and return the rank's new facts.

    This is for hosts that are containers on one machine, which shows only after MPI has started.
    """
    library, own = mpi_library.library_name(), facts[rank]
    # MPICH spins only on shared memory. Its settings would slow down a rank that uses none.
    spins = not library.startswith("MPICH") or sum(f.host_id == own.host_id for f in facts) > 1
    if spins and is_oversubscribed(ranks_on_same_machine(facts, rank)):
        for name, value in _unset_yield_settings(library).items():
            if mpi_library.change_running_setting(name, int(value)):
                os.environ[name] = value
    return _with_running_settings(own)


def _unset_yield_settings(library: str) -> dict[str, str]:
    """Return the settings that make this MPI yield, except those that already have a value."""
    wanted = (one for prefix, one in YIELD_SETTINGS.items() if library.startswith(prefix))
    return {name: value for one in wanted for name, value in one.items() if name not in os.environ}


def _with_running_settings(facts: RankFacts) -> RankFacts:
    # Only a running Open MPI can say which parameter files it has read.
    settings = own_settings(mpi_library.parameter_files())
    return replace(facts, settings=settings.recorded, compared_settings=settings.compared)


def _needs_pmix(library: str) -> bool:
    """Return whether this MPI would abort under an srun with no PMIx, before we could say why.

    Only a site's own build of Open MPI 4 or older may have Slurm's older interfaces.
    """
    is_from_pip = Path(sys.prefix).resolve() in Path(mpi_library.library_path() or "").parents
    return library.startswith("Open MPI") and (is_from_pip or not re.search(r" [1-4]\.", library))
