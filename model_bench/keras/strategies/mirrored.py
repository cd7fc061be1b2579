"""A strategy on top of one of TensorFlow's own, which mirrors variables and sums gradients."""

from typing import Any

from allreduce_bench.cases.dtypes import Array
from model_bench.keras.feeds import Batch
from model_bench.keras.framework import tf
from model_bench.keras.replica import Outcome
from model_bench.keras.strategies.base import Context, Strategy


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

    def _train_all(self, batches: list[Batch]) -> Outcome:
        spread = self._distribution.experimental_distribute_values_from_function(
            lambda replica: batches[replica.replica_id_in_sync_group % len(batches)]
        )
        outcomes = self._distribution.experimental_local_results(
            self._distribution.run(self._train, (spread,))
        )
        losses, times = zip(*outcomes, strict=True)
        return Outcome(tf.add_n(losses), tf.reduce_max(times))

    def step(self, batches: list[Batch]) -> Outcome:
        self.world.arrive()
        return self._step(batches)

    def weights(self) -> list[list[Array]]:
        copies = [
            self._distribution.experimental_local_results(v.value) for v in self.replica.variables
        ]
        return [[copy.numpy() for copy in device] for device in zip(*copies, strict=True)]
