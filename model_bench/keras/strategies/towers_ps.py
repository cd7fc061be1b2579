"""One process with one copy of the variables, on the CPU, where the towers' gradients meet."""

from collections.abc import Sequence

from model_bench.keras.feeds import Batch
from model_bench.keras.framework import Tensor, tf
from model_bench.keras.replica import Outcome
from model_bench.keras.strategies.base import Context, Strategy, TensorsOf

_SERVER = "CPU:0"


class TowersWithServer(Strategy):
    """Placed by hand, as TensorFlow's CentralStorageStrategy fails in batch normalisation."""

    backend = "tensorflow"
    sums_gradients = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.workers = self.settings.num_towers
        self.own_workers = range(self.workers)
        self.devices = [f"{context.device}:{tower}" for tower in self.own_workers]
        with tf.device(_SERVER):
            self.replica = context.make_replica()
        self._step = self.replica.compile(self._train)

    def _train(self, batches: list[Batch]) -> Outcome:
        results = []
        for tower, batch in enumerate(batches):
            with tf.device(self.devices[tower]):
                results.append(self.replica.gradients(batch))
        gradients, outcomes = zip(*results, strict=True)
        losses, times = zip(*outcomes, strict=True)
        with tf.device(_SERVER):
            self.replica.apply(_summed(gradients))
            return Outcome(tf.add_n(losses), tf.reduce_max(times))

    def step(self, batches: list[Batch]) -> Outcome:
        return self._step(batches)

    def send(self, tensors_of: TensorsOf) -> tuple[list[Tensor], Sequence[int]]:
        parts = []
        for tower in self.own_workers:
            with tf.device(self.devices[tower]):
                parts.append(tensors_of(tower))
        with tf.device(_SERVER):
            return _summed(parts), self.own_workers


def _summed(parts: Sequence[list[Tensor]]) -> list[Tensor]:
    return [tf.add_n(terms) for terms in zip(*parts, strict=True)]
