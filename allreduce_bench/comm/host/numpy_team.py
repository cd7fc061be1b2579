"""The shared-memory all-reduce in numpy, for when the extension is not built."""

from collections.abc import Callable
from functools import partial

import numpy as np

from allreduce_bench.cases.dtypes import OPS, Array, divide
from allreduce_bench.comm.calls import HALF_DTYPES, Call
from allreduce_bench.comm.host.window import NOTE_BYTES, Window
from allreduce_bench.comm.memory import split
from allreduce_bench.comm.plan import Plan, PythonPlan

_PIECE_BYTES = 448 << 10


class NumpyTeam:
    """The ranks of one host. Each posts a piece of its input, and sums one chunk of all posts.

    It also has the reduce to the first rank, and the broadcast from it, that a hierarchy needs.
    """

    @staticmethod
    def part_bytes(ranks: int) -> int:
        return NOTE_BYTES + 2 * _PIECE_BYTES

    def __init__(self, window: Window, place: int, add_barrier: Callable[[Plan], None]) -> None:
        self._rank, self._size = place, len(window.parts)
        self._add_barrier = add_barrier
        # With inputs and sums kept apart, two barriers a piece are enough.
        self._posts = window.parts[:, NOTE_BYTES : NOTE_BYTES + _PIECE_BYTES]
        self._sums = window.parts[0, NOTE_BYTES + _PIECE_BYTES :][:_PIECE_BYTES]

    def wait_in_background(self, is_in_background: bool) -> None:
        """Its waits are for messages."""

    def add(self, plan: Plan, call: Call, source: Array, result: Array, divisor: int) -> None:
        length = _PIECE_BYTES // source.itemsize
        for start in range(0, source.size, length):
            piece = source[start : start + length]
            sums = self._sums.view(piece.dtype)[: piece.size]
            if call.collective == "broadcast":
                self._add_barrier(plan)
                if self._rank == 0:
                    plan.copy(piece, sums)
            else:
                self._sum_own_chunk(plan, call, piece, sums, divisor)
            self._add_barrier(plan)
            if call.collective != ("reduce" if self._rank else "broadcast"):
                plan.copy(sums, result[start : start + length])

    def add_resident(
        self, plan: Plan, call: Call, sources: list[Array], results: list[Array]
    ) -> None:
        pieces = self._size * -(-sources[0].nbytes // (self._size * _PIECE_BYTES // 2))
        inputs, outputs = ([split(a, pieces) for a in arrays] for arrays in (sources, results))
        self._add_barrier(plan)
        for piece in range(self._rank, pieces, self._size):
            total = outputs[self._rank][piece]
            self._sum(plan, call, [own[piece] for own in inputs], total, call.divisor(self._size))
            for output in outputs:
                plan.copy(total, output[piece])
        self._add_barrier(plan)

    def _sum_own_chunk(
        self, plan: Plan, call: Call, piece: Array, sums: Array, divisor: int
    ) -> None:
        chunks, me = split(piece, self._size), self._rank
        posts = [split(post.view(piece.dtype)[: piece.size], self._size) for post in self._posts]
        for peer in range(self._size):
            if peer != me:
                plan.copy(chunks[peer], posts[me][peer])
        self._add_barrier(plan)
        terms = [chunks[me] if peer == me else post[me] for peer, post in enumerate(posts)]
        self._sum(plan, call, terms, split(sums, self._size)[me], divisor)

    def _sum(self, plan: Plan, call: Call, terms: list[Array], total: Array, divisor: int) -> None:
        assert isinstance(plan, PythonPlan)
        # This rank's own first: in place, that one is `total`.
        terms = terms[self._rank :] + terms[: self._rank]
        plan.python(partial(_reduce, call, terms, total, divisor))


def _reduce(call: Call, terms: list[Array], total: Array, divisor: int) -> None:
    wide = np.empty(total.size, np.float32) if call.dtype in HALF_DTYPES else total
    held = terms[0]
    for term in terms[1:]:
        held = OPS[call.op](held, term, wide, dtype=wide.dtype)
    if divisor > 1:
        divide(wide, divisor)
    if wide is not total:
        total[:] = wide
