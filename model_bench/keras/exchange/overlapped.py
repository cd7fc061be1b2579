"""Sends each bucket while the backward pass works on the next."""

from concurrent.futures import Future, ThreadPoolExecutor

from allreduce_bench.cases.case import Case
from allreduce_bench.world import World
from model_bench.keras.exchange.base import as_they_appear
from model_bench.keras.exchange.host import HostExchange, run_on
from model_bench.keras.framework import Tensor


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
        return as_they_appear(packed, self._send)

    def _send(self, index: int, bucket: Tensor) -> None:
        self._sending.append(self._sender.submit(run_on, self.operations[index], [bucket]))

    def sum(self, packed: list[Tensor]) -> list[Tensor]:
        while self._sending:
            self._sending.pop().result()
        return self.sums()
