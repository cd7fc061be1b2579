"""Every worker applies the average of all gradients."""

from allreduce_bench.world import World
from model_bench.keras.exchange.base import GradientExchange
from model_bench.keras.exchange.choice import make_exchange
from model_bench.keras.feeds import Batch
from model_bench.keras.replica import Outcome
from model_bench.keras.strategies.base import Context, Strategy


class AllReduce(Strategy):
    sums_gradients = True
    exchange: GradientExchange

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.backend = str(self.settings.backend)
        replica = self.replica = context.make_replica()
        self.exchange = make_exchange(self.settings, replica, self.world, context.device)
        self._step = self.exchange.make_step(
            replica.offer_gradients, lambda sums, _: replica.apply(sums)
        )
        self.join(self.world)

    def join(self, world: World) -> None:
        """Work with these ranks from now on. To change groups, `close` first."""
        self.world, self.workers, self.own_workers = world, world.size, [world.rank]
        self.exchange.connect(world)

    def step(self, batches: list[Batch]) -> Outcome:
        self.world.arrive()
        outcome: Outcome = self._step(batches[0])
        return outcome
