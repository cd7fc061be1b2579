"""Copies of an operation's buffers, which together are larger than any cache."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.comm.memory import allocate

Step = Callable[[], None]


class Pool(ABC):
    """Each slot is laid out as the operation's block is."""

    @abstractmethod
    def store(self, slot: int, block: Array) -> None: ...

    @abstractmethod
    def load(self, slot: int, block: Array) -> None: ...

    @abstractmethod
    def steps_on(self, slots: Sequence[int]) -> Step:
        """A function that runs a step on each slot in turn, and returns when all are complete."""

    def close(self) -> None:  # noqa: B027
        """Free what the garbage collector cannot."""


class HostPool(Pool):
    def __init__(self, slots: int, slot_bytes: int, step_on: Callable[[Array], Step]) -> None:
        self.blocks = allocate(slots * slot_bytes).reshape(slots, slot_bytes)
        self._step_on = step_on

    def store(self, slot: int, block: Array) -> None:
        self.blocks[slot] = block

    def load(self, slot: int, block: Array) -> None:
        block[:] = self.blocks[slot]

    def steps_on(self, slots: Sequence[int]) -> Step:
        return in_turn([self._step_on(self.blocks[slot]) for slot in slots])


def in_turn(calls: Sequence[Callable[[], object]]) -> Step:
    def run() -> None:
        for call in calls:
            call()

    return run
