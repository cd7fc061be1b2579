"""The interface that every way of summing gradients implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from allreduce_bench.cases.dtypes import dtype_named
from allreduce_bench.cases.fusion import Fusion, buckets
from allreduce_bench.world import World
from model_bench.keras.replica import Offer, Replica, flatten, unflatten
from model_bench.keras.runtime import Tensor, tf

A = TypeVar("A")  # a step's argument
R = TypeVar("R")  # a step's result
# The first half of a step: it offers a tensor per variable to be summed, and returns a result.
Produce = Callable[[A, Offer], R]
# The second half of a step: it takes the sums and that result.
Consume = Callable[[list[Tensor], R], None]


class GradientExchange(ABC):
    """Sums a tensor per variable across ranks, in buckets of `counts` elements."""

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
    def make_step(self, produce: Produce[A, R], consume: Consume[R]) -> Callable[[A], R]:
        """Return a compiled step that calls `produce`, sums across ranks, and calls `consume`."""

    def sum_tensors(self, tensors: list[Tensor]) -> list[Tensor]:
        """Return these tensors' sums across ranks, by the same path as in a training step."""
        sums = [tf.Variable(tf.zeros_like(tensor)) for tensor in tensors]

        def store_sums(totals: list[Tensor], _: object) -> None:
            for variable, total in zip(sums, totals, strict=True):
                variable.assign(total)

        self.make_step(offer_unchanged, store_sums)(tensors)
        return sums

    def pack(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Return one flat tensor per bucket, from one tensor per variable."""
        return [flatten([tensors[i] for i in bucket], self.dtype.name) for bucket in self.buckets]

    def unpack(self, packed: Sequence[Tensor]) -> list[Tensor]:
        tensors: dict[int, Tensor] = {}
        for bucket, flat in zip(self.buckets, packed, strict=True):
            parts = unflatten(flat, [self.replica.variables[index] for index in bucket])
            tensors.update(zip(bucket, parts, strict=True))
        return [tensors[index] for index in sorted(tensors)]


class TwoGraphExchange(GradientExchange):
    """Sums outside TensorFlow, between one graph that packs buckets and one that unpacks them."""

    def make_step(self, produce: Produce[A, R], consume: Consume[R]) -> Callable[[A], R]:
        def first_half(argument: A) -> tuple[list[Tensor], R]:
            packed: list[Tensor] = []
            result = produce(argument, lambda ts: packed.extend(self.start_sums(self.pack(ts))))
            return packed, result

        first_graph = self.replica.compile(first_half)
        second_graph = self.replica.compile(lambda sums, result: consume(self.unpack(sums), result))

        def step(argument: A) -> R:
            packed, result = first_graph(argument)
            second_graph(self.sum(packed), result)
            return result

        return step

    def start_sums(self, packed: list[Tensor]) -> list[Tensor]:
        """Return the argument for `sum`. It runs in the first graph, and may start sending."""
        return packed

    @abstractmethod
    def sum(self, packed: list[Tensor]) -> list[Tensor]:
        """Return each bucket's sum across ranks."""


def offer_unchanged(tensors: list[Tensor], offer: Offer) -> None:
    offer(tensors)


def send_when_ready(packed: list[Tensor], send: Callable[[int, Tensor], None]) -> list[Tensor]:
    """Return graph ops that call `send` with each bucket's index and values once it is ready."""

    def send_bucket(index: int, bucket: Tensor) -> bool:
        send(index, bucket)
        return True

    # Chained, because every rank must start the buckets in the same order.
    done: list[Tensor] = []
    for index, bucket in enumerate(packed):
        with tf.control_dependencies(done):
            done = [tf.py_function(partial(send_bucket, index), [bucket], tf.bool)]
    return done
