"""Which ranks of a job share a GPU, and which hosts have one."""

import os

from allreduce_bench.devices.driver import count_gpus, gpu_of_rank
from allreduce_bench.devices.vendors import has_gpu
from allreduce_bench.world.base import World


def nccl_host_id(world: World) -> str:
    """Return this rank's host as NCCL sees it: NCCL_HOSTID if that is set, or else its name."""
    return os.environ.get("NCCL_HOSTID") or world.hosts[world.rank]


def describe_shared_gpu(world: World, host: str = "", uses_gpu: bool = True) -> str | None:
    """Return a message that names the first two ranks on one host and GPU, if any. Collective.

    GPUs are told apart by UUID, since under `srun --gpus-per-task` every rank's is number 0.
    """
    uuid = gpu_of_rank(world.gpu_index).uuid if uses_gpu and count_gpus() else None
    owners: dict[object, int] = {}
    for rank, place in enumerate(world.allgather((uuid, host or world.hosts[world.rank]))):
        if place[0] and owners.setdefault(place, rank) != rank:
            return (
                f"ranks {owners[place]} and {rank} share {place[0]} on {place[1]}. Start at "
                "most one rank per GPU"
            )
    return None


def hosts_with_gpus(world: World) -> list[str]:
    """Return the hosts that have a GPU, whether or not it works. Collective."""
    has_one = world.allgather(has_gpu())
    return list(dict.fromkeys(host for host, has in zip(world.hosts, has_one, strict=True) if has))
