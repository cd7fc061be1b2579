"""Becoming a rank of the job that a launcher started."""

import os
from dataclasses import replace
from typing import TYPE_CHECKING

from allreduce_bench.errors import BadInput
from allreduce_bench.frameworks import mpi_library
from allreduce_bench.frameworks.loading import tensorflow_missing
from allreduce_bench.frameworks.torch import torch_missing
from allreduce_bench.host.cores import is_oversubscribed
from allreduce_bench.host.facts import RankFacts, own_facts, threads_may_cost_the_network
from allreduce_bench.host.settings import own_settings
from allreduce_bench.rendezvous.launchers import Launcher
from allreduce_bench.world.base import World
from allreduce_bench.world.progress import STARTING, Progress

if TYPE_CHECKING:
    from mpi4py import MPI


def join(
    launcher: Launcher,
    progress: Progress | None = None,
    thread_level: str = "single",
    prefers_threads: bool = False,
    needs_roll_call: bool = False,
) -> World:
    """MPI starts at `thread_level`, or for either of the other two at `multiple`, if that is safe.

    `needs_roll_call` says that the watchdogs can reach each other only through the World.
    """
    progress = progress or Progress()
    if launcher.transport == "horovod" and tensorflow_missing() and not torch_missing():
        from allreduce_bench.world.torch import TorchWorld, horovods_store

        progress.enter(STARTING, slow=True)
        store, facts = horovods_store(launcher), own_facts("torch.distributed")
        return TorchWorld(store, launcher.rank, launcher.size, launcher, facts, progress)
    if launcher.transport == "horovod":
        from allreduce_bench.world.horovod import HorovodWorld

        progress.enter(STARTING, slow=True)
        return HorovodWorld(launcher, own_facts(launcher.name), progress)
    if launcher.transport == "torch":
        from allreduce_bench.world.torch import TorchWorld, launchers_store, store_address

        meeting = f"the WORLD_SIZE={launcher.size} ranks that meet at {':'.join(store_address())}"
        progress.enter(STARTING, meeting, slow=True)
        store, facts = launchers_store(launcher), own_facts("torch.distributed")
        world = TorchWorld(store, launcher.rank, launcher.size, launcher, facts, progress)
        progress.case = ""
        return world
    comm, facts = start_launchers_mpi(launcher, thread_level, prefers_threads, needs_roll_call)
    from allreduce_bench.world.mpi import MpiWorld, with_mpi_host

    return MpiWorld(comm.Dup(), launcher, with_mpi_host(facts, comm), progress)


def start_launchers_mpi(
    launcher: Launcher, thread_level: str, prefers_threads: bool, needs_roll_call: bool = False
) -> "tuple[MPI.Intracomm, RankFacts]":
    library = mpi_library.library_name()
    facts = own_facts(library)
    _yield_if_oversubscribed(launcher, facts)
    # Any level above `single` puts locks in every MPI call. A watchdog that can name a missing
    # rank is worth Open MPI's, but not MPICH's, which cost several times more.
    wants_threads = prefers_threads or (needs_roll_call and library.startswith("Open MPI"))
    if wants_threads and not threads_may_cost_the_network(facts):
        thread_level = "multiple"
    comm = mpi_library.start_mpi(thread_level)
    if comm.size < launcher.size:
        raise BadInput(
            f"{launcher.name} started {launcher.size} processes, but {library} sees {comm.size}: "
            f"the launcher does not belong to {mpi_library.library_path()}. Use that library's "
            "own mpirun (under srun, try --mpi=pmix), or name the launcher's library in "
            "MPI4PY_LIBMPI"
        )
    # Only a running Open MPI can say which parameter files it has read.
    settings = own_settings(mpi_library.parameter_files())
    return comm, replace(facts, settings=settings.recorded, compared_settings=settings.compared)


def _yield_if_oversubscribed(launcher: Launcher, facts: RankFacts) -> None:
    """Before MPI starts: with more ranks than cores, spinning makes a call take milliseconds."""
    unbound = replace(facts, cores=facts.launcher_cores)
    if is_oversubscribed([unbound] * launcher.local_size):
        os.environ.setdefault("OMPI_MCA_mpi_yield_when_idle", "1")
        os.environ.setdefault("MPIR_CVAR_ENABLE_HEAVY_YIELD", "1")
