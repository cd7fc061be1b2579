"""A strategy on top of one of TensorFlow's own, which mirrors variables and sums gradients."""

from collections.abc import Callable, Sequence
from typing import Any

from allreduce_bench.cases.dtypes import Array
from model_bench.keras.feeds import Batch
from model_bench.keras.framework import Tensor, tf
from model_bench.keras.replica import Outcome
from model_bench.keras.strategies.base import Context, Strategy, TensorsOf


class Mirrored(Strategy):
    backend = "tensorflow"
    sums_gradients = True

    def __init__(self, context: Context, distribution: Any) -> None:
        super().__init__(context)
        self._distribution = distribution
        with distribution.scope():
            self.replica = context.make_replica()
        self._step = self.replica.compile(self._train_all)

    def _train(self, batch: Batch) -> Outcome:
        gradients, outcome = self.replica.gradients(batch)
        self.replica.apply(gradients)  # Keras sums across replicas here
        return outcome

    def _on_replicas(self, function: Callable[[Any], Any], parts: Sequence[Any]) -> Any:
        """The results of this process's replicas, each called with its part."""
        spread = self._distribution.experimental_distribute_values_from_function(
            lambda replica: parts[replica.replica_id_in_sync_group % len(parts)]
        )
        return self._distribution.experimental_local_results(
            self._distribution.run(function, (spread,))
        )

    def _train_all(self, batches: list[Batch]) -> Outcome:
        losses, times = zip(*self._on_replicas(self._train, batches), strict=True)
        return Outcome(tf.add_n(losses), tf.reduce_max(times))

    def step(self, batches: list[Batch]) -> Outcome:
        self.world.arrive()
        return self._step(batches)

    def send(self, tensors_of: TensorsOf) -> tuple[list[Tensor], Sequence[int]]:
        own = [tensors_of(worker) for worker in self.own_workers]

        def total(tensors: list[Tensor]) -> Tensor:
            placed = [tf.identity(tensor) for tensor in tensors]  # on this replica's device
            return tf.distribute.get_replica_context().all_reduce("sum", placed)

        sums = self.replica.compile(lambda parts: self._on_replicas(total, parts))(own)
        return list(sums[-1]), range(self.workers)

    def weights(self) -> list[list[Array]]:
        copies = [
            self._distribution.experimental_local_results(v.value) for v in self.replica.variables
        ]
        return [[copy.numpy() for copy in device] for device in zip(*copies, strict=True)]
