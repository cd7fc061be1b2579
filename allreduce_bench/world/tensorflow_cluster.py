"""A TensorFlow cluster made of the job's ranks."""

import socket
from functools import cache
from typing import Any

from allreduce_bench.errors import BadInput, first_line
from allreduce_bench.frameworks.loading import load_tensorflow, pin_gpu, quietly
from allreduce_bench.world.base import World


@cache
def multi_worker_strategy(world: World) -> Any:
    """TensorFlow allows one per process, made before it runs anything else."""
    tf = world.run_or_fail_all(load_tensorflow)
    has_gpu = pin_gpu(world.gpu_index)
    host = "localhost" if world.host_count == 1 else world.hosts[world.rank]
    # Each port is held until all are chosen, so no two ranks of a host get the same one.
    with socket.socket() as holder:
        holder.bind(("", 0))
        addresses = world.allgather(f"{host}:{holder.getsockname()[1]}")
    world.require_resolvable(world.hosts, "TensorFlow")
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec({"worker": addresses}),
        task_type="worker",
        task_id=world.rank,
        rpc_layer="grpc",
        num_accelerators={"GPU": int(has_gpu)},
    )
    try:
        with quietly():
            return tf.distribute.MultiWorkerMirroredStrategy(resolver)
    except RuntimeError as error:
        raise BadInput(
            f"TensorFlow's collectives did not start: {first_line(error)}. Use them before any "
            "other TensorFlow work in the process"
        ) from None
