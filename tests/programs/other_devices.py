"""What goes wrong only beside a second device. XLA's CPU device and logical CPUs play the GPUs."""

import os

os.environ["TF_XLA_FLAGS"] = "--tf_xla_enable_xla_devices"

from allreduce_bench.backends.registry import make_backend
from allreduce_bench.cases.fusion import Fusion
from allreduce_bench.frameworks.loading import wait_for_local_devices
from allreduce_bench.world.framework_groups import multi_worker_strategy
from model_bench.keras.exchange.host import HostExchange
from model_bench.keras.feeds import synthetic_steps
from model_bench.keras.replica import Replica
from model_bench.keras.runtime import tf
from model_bench.sampling import Assignment
from model_bench.settings import Settings
from tests.programs import joined
from tests.support.models import normalised_task

tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
with joined() as world:
    multi_worker_strategy(world)
    wait_for_local_devices("CPU")  # it must leave the other worker's devices alone
    replica = Replica(normalised_task(), Settings(eager=True))
    exchange = HostExchange(replica, "float32", Fusion("all"), make_backend("mpi"))
    exchange.connect(world)
    found = []
    for scale in (1.0, 10.0):
        (total,) = exchange.sum([tf.fill(exchange.counts, scale * (world.rank + 1))])
        with tf.device("/device:XLA_CPU:0"):
            found.append(float(tf.reduce_max(total)))
    step = next(
        synthetic_steps(Assignment(range(2), 2, True, 4), replica.task.samples, ["CPU:0", "CPU:1"])
    )
    if world.rank == 0:
        print(*found, *(batch.inputs.device.partition("device:")[2] for batch in step.batches))
    world.barrier()
