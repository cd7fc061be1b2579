"""The shared-memory all-reduce in numpy: the reference for native/shm.c, and its fallback."""

from mpi4py import MPI

from allreduce_bench.backends.cpu.schedule import split
from allreduce_bench.backends.cpu.window import Window
from allreduce_bench.backends.plan import Plan, PythonPlan
from allreduce_bench.cases.dtypes import Array
from allreduce_bench.world import World

_PIECE_BYTES = 512 << 10


class NumpyTeam:
    """The ranks of one host. Each posts a piece of its input, and sums one chunk of all posts."""

    def __init__(self, world: World, node: MPI.Intracomm) -> None:
        self._rank, self._size = node.rank, node.size
        self.window = Window(world, node, 2 * _PIECE_BYTES)
        # With inputs and sums kept apart, two barriers a piece are enough.
        self._posts = self.window.parts[:, :_PIECE_BYTES]
        self._sums = self.window.parts[0, _PIECE_BYTES:]

    def allreduce(self, plan: Plan, source: Array, result: Array | None, average: bool) -> None:
        length = _PIECE_BYTES // source.itemsize
        for start in range(0, source.size, length):
            piece = source[start : start + length]
            chunks = split(piece, self._size)
            posts = [
                split(post.view(piece.dtype)[: piece.size], self._size) for post in self._posts
            ]
            sums = self._sums.view(piece.dtype)[: piece.size]
            for peer in self._peers():
                plan.copy(chunks[peer], posts[self._rank][peer])
            self._barrier(plan)
            terms = [posts[peer][self._rank] for peer in self._peers()]
            self._sum(plan, chunks[self._rank], terms, split(sums, self._size)[self._rank], average)
            self._barrier(plan)
            if result is not None:
                plan.copy(sums, result[start : start + length])

    def allreduce_resident(self, plan: Plan, sources: list[Array], results: list[Array]) -> None:
        """`sources` and `results` hold every rank's buffer."""
        pieces = self._size * -(-sources[0].nbytes // (self._size * _PIECE_BYTES // 2))
        inputs, outputs = ([split(a, pieces) for a in arrays] for arrays in (sources, results))
        self._barrier(plan)
        for piece in range(self._rank, pieces, self._size):
            total = outputs[self._rank][piece]
            terms = [inputs[peer][piece] for peer in self._peers()]
            self._sum(plan, inputs[self._rank][piece], terms, total, average=True)
            for peer in self._peers():
                plan.copy(total, outputs[peer][piece])
        self._barrier(plan)

    def broadcast(self, plan: Plan, data: Array) -> None:
        length = _PIECE_BYTES // data.itemsize
        for start in range(0, data.size, length):
            piece = data[start : start + length]
            shared = self._sums.view(piece.dtype)[: piece.size]
            self._barrier(plan)
            if self._rank == 0:
                plan.copy(piece, shared)
            self._barrier(plan)
            if self._rank != 0:
                plan.copy(shared, piece)

    def _barrier(self, plan: Plan) -> None:
        assert isinstance(plan, PythonPlan)
        plan.python(self.window.barrier)

    def _peers(self) -> list[int]:
        return [(self._rank + step) % self._size for step in range(1, self._size)]

    def _sum(
        self, plan: Plan, held: Array, terms: list[Array], total: Array, average: bool
    ) -> None:
        for term in terms:
            plan.combine(held, term, total)
            held = total
        if average:
            plan.average(total, self._size)
