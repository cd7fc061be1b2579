"""Which ranks are on the same host.

They are those with the same `own_host_id`. MPI and the library's shared memory each narrow that.
"""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from allreduce_bench.host.facts import own_host_id

if TYPE_CHECKING:
    from mpi4py import MPI


def mpi_host_id(comm: "MPI.Intracomm") -> str:
    """Return a host id that also tells containers of one name apart, if MPI does. Collective."""
    from mpi4py import MPI

    node = comm.Split_type(MPI.COMM_TYPE_SHARED, comm.rank)
    first_rank = node.bcast(comm.rank)
    node.Free()
    return f"{own_host_id()} {first_rank}"


def shared_memory_host_id() -> str:
    """Return a host id that is equal only for ranks that can share the library's window.

    A window is passed through a socket of the network namespace, and only to the same user.
    """
    return f"{own_host_id()} {Path('/proc/self/ns/net').stat().st_ino} {os.geteuid()}"
