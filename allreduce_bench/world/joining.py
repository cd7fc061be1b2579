"""Becoming a rank of the job that a launcher started."""

from dataclasses import replace
from functools import partial

from allreduce_bench.frameworks.loading import tensorflow_missing, torch_missing
from allreduce_bench.host.facts import own_facts
from allreduce_bench.rendezvous import stores
from allreduce_bench.rendezvous.hosts import mpi_host_id
from allreduce_bench.rendezvous.launchers import Launcher
from allreduce_bench.rendezvous.mpi import start_launchers_mpi, yield_if_cores_are_shared
from allreduce_bench.world.base import World
from allreduce_bench.world.progress import STARTING, Progress


def join(
    launcher: Launcher,
    progress: Progress | None = None,
    thread_level: str = "single",
    prefers_threads: bool = False,
    needs_roll_call: bool = False,
) -> World:
    """Connect to the other ranks over the launcher's transport, and return their World.

    The last three arguments choose MPI's thread level, as in `start_launchers_mpi`.
    `needs_roll_call` says that the watchdogs can reach each other only through the World.
    """
    progress = progress or Progress()
    if launcher.transport == "mpi":
        comm, facts = start_launchers_mpi(launcher, thread_level, prefers_threads, needs_roll_call)
        from allreduce_bench.world.mpi import MpiWorld

        facts = replace(facts, host_id=mpi_host_id(comm))
        world: World = MpiWorld(comm.Dup(), launcher, facts, progress)
        if world.oversubscribed:
            world.facts = world.allgather(yield_if_cores_are_shared(world.facts, world.rank))
        return world
    address = ":".join(stores.master_address())
    awaited = f"the WORLD_SIZE={launcher.size} ranks that meet at {address}"
    progress.enter(STARTING, awaited if launcher.transport == "torch" else "", slow=True)
    if launcher.transport == "torch":
        master = stores.with_prefix("allreduce-bench", stores.connect_to_master_store(launcher))
        try:
            store = stores.FreshPrefix(master, launcher.rank, launcher.size).agree(max_pause=0.5)
        except RuntimeError as error:
            raise stores.master_store_error(error) from None
    elif tensorflow_missing() and not torch_missing():  # Horovod's store needs no TensorFlow
        broadcast = partial(stores.HorovodStore("allreduce-bench").broadcast, launcher.rank)
        store = stores.new_tcp_store(launcher.rank, launcher.spans_hosts, broadcast)
    else:
        from allreduce_bench.world.horovod import HorovodWorld

        return HorovodWorld(launcher, own_facts(launcher.name), progress)
    from allreduce_bench.world.torch import TorchWorld

    facts = own_facts("torch.distributed")
    world = TorchWorld(store, launcher.rank, launcher.size, launcher, facts, progress)
    progress.case = ""
    return world
