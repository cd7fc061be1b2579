"""The strategies that all-reduce over a backend: gradients in `allreduce`, weights in `sma`."""

from collections.abc import Iterator
from contextlib import contextmanager

from allreduce_bench.world import World
from model_bench.keras.exchange.base import GradientExchange, offer_unchanged
from model_bench.keras.exchange.choice import make_exchange
from model_bench.keras.feeds import Batch
from model_bench.keras.replica import Offer
from model_bench.keras.runtime import Tensor, tf
from model_bench.keras.strategies.base import Context, Strategy
from model_bench.settings import Settings
from model_bench.trainer import StandaloneTransfer, Step, StepResult

_PULL_TO_MEAN = 0.1


class ExchangeStrategy(Strategy):
    """A strategy that all-reduces a tensor per variable in each step, over --backend."""

    exchange: GradientExchange

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.backend = str(self.settings.backend)
        self.replica = context.make_replica()
        self.exchange = make_exchange(self.settings, self.replica, self.world, context.device)
        self.exchange.connect(self.world)


class AllReduce(ExchangeStrategy):
    """Every worker applies the average of all gradients."""

    sums_gradients = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._step = self.exchange.make_step(
            self.replica.offer_gradients, lambda sums, _: self.replica.apply_gradients(sums)
        )

    def step(self, step: Step) -> StepResult:
        self.world.count_arrival()
        return self._step(step.batches[0])

    def regroup(self, world: World) -> None:
        self.world, self.workers, self.own_workers = world, world.size, [world.rank]
        self.exchange.connect(world)
        self.replica.optimizer.iterations.assign(max(world.allgather(self.steps_taken)))
        self.broadcast_state()

    @contextmanager
    def exchange_paused(self) -> Iterator[None]:
        self.exchange.disconnect()
        yield
        self.exchange.connect(self.world)

    @contextmanager
    def standalone_transfers(self, settings: Settings) -> Iterator[list[StandaloneTransfer]]:
        exchange = make_exchange(settings, self.replica, self.world, self.context.device)
        exchange.connect(self.world)
        tensors = [tf.random.uniform(v.shape, dtype=v.dtype) for v in self.replica.variables]
        sink = tf.Variable(0.0)

        def consume(sums: list[Tensor], _: object) -> None:
            # A graph drops an all-reduce whose result nothing uses.
            firsts = [tf.cast(tf.reshape(total, [-1])[0], tf.float32) for total in sums]
            sink.assign(tf.add_n(firsts))

        step = exchange.make_step(offer_unchanged, consume)

        def run() -> None:
            step(tensors)
            self.wait_for_devices()

        yield [StandaloneTransfer("reduce", sum(exchange.counts) * exchange.dtype.itemsize, run)]
        exchange.disconnect()


class ModelAveraging(ExchangeStrategy):
    """KungFu's synchronous model averaging: local steps, each with a pull toward the mean model."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._step = self.exchange.make_step(self._offer_weights, self._average_and_apply)

    def _offer_weights(self, batch: Batch, offer: Offer) -> tuple[list[Tensor], StepResult]:
        offer([tf.convert_to_tensor(variable) for variable in self.replica.variables])
        return self.replica.compute_gradients(batch)

    def _average_and_apply(
        self, sums: list[Tensor], local: tuple[list[Tensor], StepResult]
    ) -> None:
        for variable, total in zip(self.replica.variables, sums, strict=True):
            variable.assign((1 - _PULL_TO_MEAN) * variable + _PULL_TO_MEAN / self.workers * total)
        self.replica.apply_gradients(local[0])

    def step(self, step: Step) -> StepResult:
        self.world.count_arrival()
        return self._step(step.batches[0])[1]
