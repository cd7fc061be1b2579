"""No communication: the ceiling for every other strategy."""

from model_bench.keras.feeds import Batch
from model_bench.keras.replica import Outcome
from model_bench.keras.strategies.base import Context, Strategy


class Independent(Strategy):
    backend = "none"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.replica = context.make_replica()
        self._step = self.replica.compile(self._train)

    def _train(self, batch: Batch) -> Outcome:
        gradients, outcome = self.replica.gradients(batch)
        self.replica.apply(gradients)
        return outcome

    def step(self, batches: list[Batch]) -> Outcome:
        return self._step(batches[0])
