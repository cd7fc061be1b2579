"""Which ranks of a job share a GPU, and which hosts leave theirs idle."""

import os

from allreduce_bench.host import gpus
from allreduce_bench.world.base import World


def nccl_host_id(world: World) -> str:
    """Return this rank's host as NCCL sees it: NCCL_HOSTID if that is set, or else its name."""
    return os.environ.get("NCCL_HOSTID") or world.hosts[world.rank]


def describe_shared_gpu(world: World, host: str, gpu: str | None) -> str | None:
    """Return a message that names the first two ranks on one host and GPU, if any. Collective."""
    owners: dict[object, int] = {}
    for rank, place in enumerate(world.allgather((host, gpu))):
        if place[1] is not None and owners.setdefault(place, rank) != rank:
            return (
                f"ranks {owners[place]} and {rank} share GPU {place[1]} on {place[0]}. Start at "
                "most one rank per GPU"
            )
    return None


def describe_shared_visible_gpu(world: World, visible: int) -> str | None:
    """Call `describe_shared_gpu` for a framework that says only how many GPUs it sees."""
    gpu = gpus.visible_id(world.gpu_index % visible) if visible else None
    return describe_shared_gpu(world, world.hosts[world.rank], gpu)


def hosts_with_gpus(world: World) -> list[str]:
    """Return the hosts that have a GPU, whether or not it works. Collective."""
    has_one = world.allgather(gpus.has_nvidia_gpu())
    return list(dict.fromkeys(host for host, has in zip(world.hosts, has_one, strict=True) if has))
