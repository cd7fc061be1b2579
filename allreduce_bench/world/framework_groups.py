"""Making PyTorch's groups and TensorFlow's cluster from a World. Every function is collective."""

import socket
from functools import cache
from typing import TYPE_CHECKING, Any, cast
from uuid import uuid4

from allreduce_bench.errors import BadInput, first_line
from allreduce_bench.frameworks.loading import load_tensorflow, load_torch, pin_gpu, silenced_stderr
from allreduce_bench.rendezvous.gloo import why_gloo_is_unreachable
from allreduce_bench.rendezvous.stores import NO_TIMEOUT, new_tcp_store, with_prefix
from allreduce_bench.world.base import SharedRefusal, World

if TYPE_CHECKING:
    from torch._C._distributed_c10d import ProcessGroup, Store


def new_store(world: World) -> "Store":
    if world.store is not None:
        return with_prefix(world.broadcast(uuid4().hex), world.store)
    world.require_resolvable(world.hostnames[:1], "torch.distributed")
    with silenced_stderr():  # The store warns of each client whose address has no name.
        store = new_tcp_store(world.rank, world.host_count > 1, world.broadcast)
        world.barrier()
    return store


def new_process_group(world: World, library: str, **options: Any) -> "ProcessGroup":
    """Make and return torch's default group, or a second group if there is one already."""
    load_torch()
    import torch.distributed as dist

    if dist.is_initialized():
        return cast(dist.ProcessGroup, dist.new_group(backend=library, timeout=NO_TIMEOUT))
    options |= {"store": new_store(world), "rank": world.rank, "world_size": world.size}
    dist.init_process_group(library, timeout=NO_TIMEOUT, **options)
    return cast(dist.ProcessGroup, dist.group.WORLD)


def require_reachable_by_gloo(world: World) -> None:
    if problem := world.first_problem(why_gloo_is_unreachable() if world.host_count > 1 else None):
        raise SharedRefusal(problem)


@cache
def multi_worker_strategy(world: World) -> Any:
    """Return the process's one MultiWorkerMirroredStrategy. Call it before TensorFlow runs ops."""
    tf = world.run_or_fail_all(load_tensorflow)
    has_gpu = pin_gpu(world.gpu_index)
    host = "localhost" if world.host_count == 1 else world.hostnames[world.rank]
    # Each port is held until all are chosen, so no two ranks of a host get the same one.
    with socket.socket() as holder:
        holder.bind(("", 0))
        addresses = world.allgather(f"{host}:{holder.getsockname()[1]}")
    world.require_resolvable(world.hostnames, "TensorFlow")
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec({"worker": addresses}),
        task_type="worker",
        task_id=world.rank,
        rpc_layer="grpc",
        num_accelerators={"GPU": int(has_gpu)},
    )
    try:
        with silenced_stderr():
            return tf.distribute.MultiWorkerMirroredStrategy(resolver)
    except RuntimeError as error:
        raise BadInput(
            f"TensorFlow's collectives did not start: {first_line(error)}. Use them before any "
            "other TensorFlow work in the process"
        ) from None
