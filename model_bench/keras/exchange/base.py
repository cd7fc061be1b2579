"""What an exchange must offer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from allreduce_bench.cases.dtypes import dtype_named
from allreduce_bench.cases.fusion import Fusion, buckets
from allreduce_bench.world import World
from model_bench.keras.framework import Tensor, tf
from model_bench.keras.replica import Offer, Replica, flatten, unflatten

# Calls its second argument with a tensor per variable to be summed, and returns the step's result.
Produce = Callable[[Any, Offer], Any]
# Takes the sums, and that result.
Consume = Callable[[list[Tensor], Any], None]


class GradientExchange(ABC):
    note: str | None = None

    def __init__(self, replica: Replica, dtype: str, fusion: Fusion) -> None:
        self.replica, self.dtype, self.fusion = replica, dtype_named(dtype), fusion
        # Last layer first: that is the order in which gradients appear.
        last = len(replica.counts) - 1
        sizes = [count * self.dtype.itemsize for count in reversed(replica.counts)]
        limit = sum(sizes) if fusion.kind == "all" else fusion.amount
        self.buckets = [[last - place for place in group] for group in buckets(sizes, limit)]
        self.counts = [sum(replica.counts[index] for index in bucket) for bucket in self.buckets]

    @abstractmethod
    def connect(self, world: World) -> None:
        """Sum over these ranks from now on. Steps made earlier stay valid."""

    @abstractmethod
    def disconnect(self) -> None: ...

    @abstractmethod
    def make_step(self, produce: Produce, consume: Consume) -> Callable[[Any], Any]:
        """A compiled step: produce, sum across ranks, consume."""

    def sum_of(self, tensors: list[Tensor]) -> list[Tensor]:
        """The sums that a step would be handed, through a step like any other."""
        sums = [tf.Variable(tf.zeros_like(tensor)) for tensor in tensors]

        def keep(totals: list[Tensor], _: object) -> None:
            for variable, total in zip(sums, totals, strict=True):
                variable.assign(total)

        self.make_step(lambda given, offer: offer(given), keep)(tensors)
        return sums

    def pack(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [flatten([tensors[i] for i in bucket], self.dtype.name) for bucket in self.buckets]

    def unpack(self, packed: Sequence[Tensor]) -> list[Tensor]:
        tensors: dict[int, Tensor] = {}
        for bucket, flat in zip(self.buckets, packed, strict=True):
            parts = unflatten(flat, [self.replica.variables[index] for index in bucket])
            tensors.update(zip(bucket, parts, strict=True))
        return [tensors[index] for index in sorted(tensors)]


class BetweenGraphs(GradientExchange):
    """Sums outside TensorFlow, between one graph that packs and one that unpacks."""

    def make_step(self, produce: Produce, consume: Consume) -> Callable[[Any], Any]:
        def first_half(argument: Any) -> tuple[list[Tensor], Any]:
            handed: list[Tensor] = []
            rest = produce(argument, lambda parts: handed.extend(self.hand_over(self.pack(parts))))
            return handed, rest

        before = self.replica.compile(first_half)
        after = self.replica.compile(lambda sums, rest: consume(self.unpack(sums), rest))

        def step(argument: Any) -> Any:
            packed, rest = before(argument)
            after(self.sum(packed), rest)
            return rest

        return step

    def hand_over(self, packed: list[Tensor]) -> list[Tensor]:
        """Runs inside the first graph, and gives what `sum` is called with."""
        return packed

    @abstractmethod
    def sum(self, packed: list[Tensor]) -> list[Tensor]: ...


def as_they_appear(packed: list[Tensor], send: Callable[[int, Tensor], None]) -> list[Tensor]:
    """Graph ops that call `send` with each bucket's index and values, once it is computed."""

    def call(index: int, bucket: Tensor) -> bool:
        send(index, bucket)
        return True

    # Chained, because every rank must start the buckets in the same order.
    done: list[Tensor] = []
    for index, bucket in enumerate(packed):
        with tf.control_dependencies(done):
            done = [tf.py_function(partial(call, index), [bucket], tf.bool)]
    return done
