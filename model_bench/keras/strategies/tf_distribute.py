"""The strategies in which TensorFlow itself sums the gradients."""

from collections.abc import Callable, Sequence
from typing import Any

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.world.framework_groups import multi_worker_strategy
from model_bench.keras.feeds import Batch
from model_bench.keras.runtime import Tensor, tf
from model_bench.keras.strategies.base import Context, Strategy, TensorsFor
from model_bench.trainer import Step, StepResult

_SERVER_DEVICE = "CPU:0"


class Mirrored(Strategy):
    """A strategy built on one of tf.distribute's, which mirrors variables and sums gradients."""

    backend = "tensorflow"
    sums_gradients = True

    def __init__(self, context: Context, distribution: Any) -> None:
        super().__init__(context)
        self._distribution = distribution
        with distribution.scope():
            self.replica = context.make_replica()
        self._step = self.replica.compile(self._train_all_replicas)

    def _run_per_replica(self, function: Callable[..., Tensor], parts: list[Tensor]) -> Tensor:
        """Call `function` on each local replica with its part, and return their results."""
        distributed = self._distribution.experimental_distribute_values_from_function(
            lambda replica: parts[replica.replica_id_in_sync_group % len(parts)]
        )
        results = self._distribution.run(function, (distributed,))
        return self._distribution.experimental_local_results(results)

    def _train_all_replicas(self, batches: list[Batch]) -> StepResult:
        losses, times = zip(*self._run_per_replica(self.replica.train, batches), strict=True)
        return StepResult(tf.add_n(losses), tf.reduce_max(times))

    def step(self, step: Step) -> StepResult:
        self.world.count_arrival()
        return self._step(step.batches)

    def send_tensors(self, tensors_for: TensorsFor) -> tuple[list[Tensor], Sequence[int]]:
        own = [tensors_for(worker) for worker in self.own_workers]

        def all_reduce_sum(tensors: list[Tensor]) -> Tensor:
            placed = [tf.identity(tensor) for tensor in tensors]  # on this replica's device
            return tf.distribute.get_replica_context().all_reduce("sum", placed)

        sums = self.replica.compile(lambda parts: self._run_per_replica(all_reduce_sum, parts))(own)
        return list(sums[-1]), range(self.workers)

    def weights(self) -> list[list[Array]]:
        local_copies = self._distribution.experimental_local_results
        copies = [local_copies(variable.value) for variable in self.replica.variables]
        return [[copy.numpy() for copy in device] for device in zip(*copies, strict=True)]


class MultiWorker(Mirrored):
    """A replica on each rank, with TensorFlow's MultiWorkerMirroredStrategy."""

    def __init__(self, context: Context) -> None:
        super().__init__(context, multi_worker_strategy(context.world))


class Towers(Mirrored):
    """One process with a replica on each device, with TensorFlow's MirroredStrategy."""

    def __init__(self, context: Context) -> None:
        towers = context.settings.num_towers
        devices = [f"{context.device}:{index}" for index in range(towers)]
        super().__init__(context, tf.distribute.MirroredStrategy(devices))
        self.workers, self.own_workers = towers, range(towers)
        self.devices = devices


class TowersWithServer(Strategy):
    """One process with one copy of the variables on the CPU, which sums the towers' gradients.

    The ops are placed here, as TensorFlow's CentralStorageStrategy fails in batch normalization.
    """

    backend = "tensorflow"
    sums_gradients = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.workers = self.settings.num_towers
        self.own_workers = range(self.workers)
        self.devices = [f"{context.device}:{tower}" for tower in self.own_workers]
        with tf.device(_SERVER_DEVICE):
            self.replica = context.make_replica()
        self._step = self.replica.compile(self._train_all_replicas)

    def _train_all_replicas(self, batches: list[Batch]) -> StepResult:
        per_tower = []
        for tower, batch in enumerate(batches):
            with tf.device(self.devices[tower]):
                per_tower.append(self.replica.compute_gradients(batch))
        gradients, results = zip(*per_tower, strict=True)
        losses, times = zip(*results, strict=True)
        with tf.device(_SERVER_DEVICE):
            self.replica.apply_gradients(_sum_over_towers(gradients))
            return StepResult(tf.add_n(losses), tf.reduce_max(times))

    def step(self, step: Step) -> StepResult:
        return self._step(step.batches)

    def send_tensors(self, tensors_for: TensorsFor) -> tuple[list[Tensor], Sequence[int]]:
        parts = []
        for tower in self.own_workers:
            with tf.device(self.devices[tower]):
                parts.append(tensors_for(tower))
        with tf.device(_SERVER_DEVICE):
            return _sum_over_towers(parts), self.own_workers


def _sum_over_towers(parts: Sequence[list[Tensor]]) -> list[Tensor]:
    return [tf.add_n(terms) for terms in zip(*parts, strict=True)]
