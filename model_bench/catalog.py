"""The strategies by name, with what must be known of each before a framework loads."""

from typing import NamedTuple


class Entry(NamedTuple):
    path: str
    uses_backend: bool = False
    needs_mpi: bool = False
    has_servers: bool = False
    has_towers: bool = False
    needs_threads: bool = False  # it calls MPI from two threads at once
    is_asynchronous: bool = False  # a worker does not wait for the others


STRATEGIES = {
    "allreduce": Entry("allreduce:AllReduce", uses_backend=True),
    "independent": Entry("independent:Independent", is_asynchronous=True),
    "ps-sync": Entry("ps_sync:SyncParameterServers", needs_mpi=True, has_servers=True),
    "ps-async": Entry(
        "ps_async:AsyncParameterServers", needs_mpi=True, has_servers=True, is_asynchronous=True
    ),
    "towers": Entry("towers:Towers", needs_mpi=True, has_towers=True),
    "towers-ps": Entry("towers_ps:TowersWithServer", needs_mpi=True, has_towers=True),
    "multi-worker": Entry("multi_worker:MultiWorker", needs_mpi=True),
    "sma": Entry("sma:ModelAveraging", uses_backend=True),
    "pair-averaging": Entry(
        "pair_averaging:PairAveraging", needs_mpi=True, needs_threads=True, is_asynchronous=True
    ),
}
# Each is a strategy, and for some a backend.
KUNGFU_NAMES = {
    "sync-sgd": ("allreduce", None),
    "sync-sgd-nccl": ("allreduce", "nccl"),
    "sync-sgd-hierarchical-nccl": ("allreduce", "nccl+cpu"),
    "async-sgd": ("pair-averaging", None),
    "sma": ("sma", None),
}
