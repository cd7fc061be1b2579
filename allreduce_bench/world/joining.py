"""Becoming a rank of the job that a launcher started."""

from allreduce_bench.errors import BadInput
from allreduce_bench.frameworks import mpi_library
from allreduce_bench.host.facts import own_facts
from allreduce_bench.world.base import World
from allreduce_bench.world.launchers import GLOO, Launcher, yield_if_oversubscribed
from allreduce_bench.world.progress import Progress


def default_thread_level(launcher: Launcher, needs_threads: bool, supervised: bool) -> str:
    """Any level above `single` puts locks in every MPI call, which shows at small sizes.

    Across hosts under another launcher, only `multiple` lets the watchdog name a missing rank.
    That is worth Open MPI's locks, but not MPICH's, which cost several times more.
    """
    needs_roll_call = not supervised and launcher.local_size < launcher.size
    is_cheap = mpi_library.library_name().startswith("Open MPI")
    return "multiple" if needs_threads or (needs_roll_call and is_cheap) else "single"


def join_mpi(launcher: Launcher, thread_level: str, progress: Progress) -> World:
    yield_if_oversubscribed(launcher)
    library = mpi_library.library_name()
    facts = own_facts(library)
    comm = mpi_library.start_mpi(thread_level)
    if comm.size < launcher.size:
        raise BadInput(
            f"{launcher.name} started {launcher.size} processes, but {library} sees {comm.size}: "
            f"the launcher does not belong to {mpi_library.library_path()}. Use that library's "
            "own mpirun (under srun, try --mpi=pmix), or name the launcher's library in "
            "MPI4PY_LIBMPI"
        )
    from allreduce_bench.world.mpi import MpiWorld

    return MpiWorld(comm.Dup(), facts, progress)


def join_gloo(progress: Progress) -> World:
    from allreduce_bench.world.horovod import HorovodWorld

    return HorovodWorld(own_facts(GLOO), progress)


def leave(world: World) -> None:
    world.close()
    if world.comm is not None:
        from mpi4py import MPI

        MPI.Finalize()
