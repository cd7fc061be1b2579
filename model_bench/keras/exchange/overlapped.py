"""Sends each bucket while the backward pass works on the next."""

from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from allreduce_bench.cases.case import Case
from allreduce_bench.world import World
from model_bench.keras.exchange.host import HostExchange, run_on
from model_bench.keras.framework import Tensor, tf


class OverlappedExchange(HostExchange):
    note = "overlapped"

    def cases(self) -> list[Case]:
        return [Case((count,), dtype=self.dtype, in_background=True) for count in self.counts]

    def connect(self, world: World) -> None:
        super().connect(world)
        self._sender = ThreadPoolExecutor(1)
        self._sending: list[Future[None]] = []

    def disconnect(self) -> None:
        self._sender.shutdown()
        super().disconnect()

    def hand_over(self, packed: list[Tensor]) -> list[Tensor]:
        # Chained, because every rank must start the buckets in the same order.
        done: list[Tensor] = []
        for index, bucket in enumerate(packed):
            with tf.control_dependencies(done):
                done = [tf.py_function(partial(self._send, index), [bucket], tf.bool)]
        return done

    def _send(self, index: int, bucket: Tensor) -> bool:
        self._sending.append(self._sender.submit(run_on, self.operations[index], [bucket]))
        return True

    def sum(self, packed: list[Tensor]) -> list[Tensor]:
        while self._sending:
            self._sending.pop().result()
        return self.sums
