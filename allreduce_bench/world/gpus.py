"""Which ranks of a job share a GPU, and which hosts leave theirs idle."""

import os

from allreduce_bench.host import gpus
from allreduce_bench.world.base import World


def nccl_host(world: World) -> str:
    """NCCL takes ranks with different NCCL_HOSTID values to be on different hosts."""
    return os.environ.get("NCCL_HOSTID") or world.hosts[world.rank]


def shared_gpu(world: World, host: str, gpu: str | None) -> str | None:
    """Names the first two ranks that give the same host and GPU. Collective."""
    owners: dict[object, int] = {}
    for rank, place in enumerate(world.allgather((host, gpu))):
        if place[1] is not None and owners.setdefault(place, rank) != rank:
            return (
                f"ranks {owners[place]} and {rank} share GPU {place[1]} on {place[0]}. Start at "
                "most one rank per GPU"
            )
    return None


def shared_visible_gpu(world: World, visible: int) -> str | None:
    """The same, for a framework that only says how many GPUs it sees."""
    gpu = gpus.visible_id(world.gpu_index % visible) if visible else None
    return shared_gpu(world, world.hosts[world.rank], gpu)


def hosts_with_gpus(world: World) -> list[str]:
    """Those that have one, whether or not it works. Collective."""
    has_one = world.allgather(gpus.has_nvidia_gpu())
    return list(dict.fromkeys(host for host, has in zip(world.hosts, has_one, strict=True) if has))
