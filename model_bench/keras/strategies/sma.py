"""KungFu's synchronous model averaging: local steps, each with a pull toward the mean model."""

from model_bench.keras.exchange.choice import make_exchange
from model_bench.keras.feeds import Batch
from model_bench.keras.framework import Tensor, tf
from model_bench.keras.replica import Offer, Outcome
from model_bench.keras.strategies.base import Context, Strategy

PULL = 0.1


class ModelAveraging(Strategy):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.backend = str(self.settings.backend)
        self.replica = context.make_replica()
        self.exchange = make_exchange(self.settings, self.replica, self.world, context.device)
        self.exchange.connect(self.world)
        self._step = self.exchange.make_step(self._offer_weights, self._pull_and_apply)

    def _offer_weights(self, batch: Batch, offer: Offer) -> tuple[list[Tensor], Outcome]:
        offer([tf.convert_to_tensor(variable) for variable in self.replica.variables])
        return self.replica.gradients(batch)

    def _pull_and_apply(self, sums: list[Tensor], local: tuple[list[Tensor], Outcome]) -> None:
        for variable, total in zip(self.replica.variables, sums, strict=True):
            variable.assign((1 - PULL) * variable + PULL / self.workers * total)
        self.replica.apply(local[0])

    def step(self, batches: list[Batch]) -> Outcome:
        self.world.arrive()
        outcome: Outcome = self._step(batches[0])[1]
        return outcome
