"""Finding the other ranks of the job that this process is in."""

import atexit
import os
import sys
from functools import cache
from itertools import count
from typing import TYPE_CHECKING, Any

from allreduce_bench.comm.peers import Alone, HorovodPeers, MpiPeers, Peers, TorchPeers
from allreduce_bench.errors import BadInput
from allreduce_bench.frameworks.mpi_library import load_mpi
from allreduce_bench.frameworks.torch import load_torch
from allreduce_bench.rendezvous.launchers import Launcher, detect_launcher
from allreduce_bench.world.joining import start_launchers_mpi
from allreduce_bench.world.torch import connect_to_store

if TYPE_CHECKING:
    from mpi4py import MPI

_numbers = count()  # all ranks make their communicators in the same order


def peers_in(comm: Any, timeout: float | None) -> Peers:
    mpi = sys.modules.get("mpi4py.MPI")
    if not (mpi and isinstance(comm, mpi.Intracomm) and comm):
        raise BadInput(
            f"{comm!r:.60} is not an mpi4py intracommunicator that has this rank. Give one, or "
            "nothing for all ranks of the job"
        )
    return MpiPeers(comm, timeout)


def peers_of_the_job(timeout: float | None) -> Peers:
    launcher, name = detect_launcher(), f"allreduce-bench-communicator-{next(_numbers)}"
    dist, mpi = sys.modules.get("torch.distributed"), sys.modules.get("mpi4py.MPI")
    if launcher and launcher.transport == "mpi":
        return MpiPeers(_launchers_mpi(launcher), timeout)
    if launcher and launcher.transport == "horovod":
        host, port = (os.environ[f"HOROVOD_GLOO_RENDEZVOUS_{part}"] for part in ("ADDR", "PORT"))
        return HorovodPeers((host, port, name), launcher.rank, launcher.size, timeout)
    # Also without a launcher: torch.multiprocessing and MPI_Comm_spawn set no variables.
    if dist and dist.is_available() and dist.is_initialized():
        store = dist.PrefixStore(name, dist.distributed_c10d._get_default_store())
        return TorchPeers(store, dist.get_rank(), dist.get_world_size(), timeout)
    if launcher:
        store = load_torch().distributed.PrefixStore(name, _launchers_store(launcher, timeout))
        return TorchPeers(store, launcher.rank, launcher.size, timeout)
    if mpi and mpi.Is_initialized() and not mpi.Is_finalized():
        return MpiPeers(mpi.COMM_WORLD, timeout)
    return Alone(0, 1)


_launchers_store = cache(connect_to_store)  # rank 0 may be serving it


def _launchers_mpi(launcher: Launcher) -> "MPI.Intracomm":
    load_mpi()
    from mpi4py import MPI

    if MPI.Is_finalized():
        raise BadInput("MPI has been finalized, and cannot start again. Finalize it later")
    if not MPI.Is_initialized():
        atexit.register(_finalize, os.getpid())
    return start_launchers_mpi(launcher, "serialized", prefers_threads=True)[0]


def _finalize(rank_pid: int) -> None:
    """It waits for all ranks, so after an uncaught exception mpirun is left to end them."""
    from mpi4py import MPI

    if os.getpid() != rank_pid:  # a forked child inherits its parent's exit handlers
        return
    if MPI.Is_initialized() and not (MPI.Is_finalized() or hasattr(sys, "last_value")):
        MPI.Finalize()
