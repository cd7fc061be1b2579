"""Collectives across hosts of several ranks: shared memory inside each, and messages between them.

Each rank carries its own slice of the data, to the ranks that have its place on the other hosts.
So every port of a host is used, wherever the transport gives different ranks different ports.
"""

from collections.abc import Callable, Iterator

import numpy as np

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.comm.calls import Call
from allreduce_bench.comm.host.shm_group import NativeShmGroup
from allreduce_bench.comm.memory import round_up, split
from allreduce_bench.comm.messages import allreduce, collectives
from allreduce_bench.comm.messages.schedule import Schedule, SendRecv
from allreduce_bench.comm.placement import Placement
from allreduce_bench.comm.plan import Plan

_MIN_SLICE_BYTES = 32 << 10  # for less, one more rank's messages cost more than its port gains
_CACHE_LINE = 64
# A segment's ring sends each chunk in this many pieces. Segments are kept short, because nothing
# hides the time that the host takes to reduce the first one and to share the last.
_SEGMENT_PIECES = 8


def count_carriers(call: Call, placement: Placement) -> int:
    """Return how many ranks of each host would carry a slice. With one, there are no slices."""
    fewest = min(map(len, placement.ranks_by_host))
    if call.collective in ("allreduce", "reduce", "broadcast"):
        return max(1, min(fewest, call.size_bytes // _MIN_SLICE_BYTES))
    if call.collective in ("allgather", "reduce_scatter"):
        # A slice is then a rank's own chunk of every host's block, so the blocks must be alike.
        blocks = [[*range(first, first + fewest)] for first in range(0, placement.size, fewest)]
        return fewest if placement.ranks_by_host == blocks else 1
    return 1


class SlicedCall:
    """Adds the steps of one call, for which `count_carriers` is above 1, to a plan."""

    def __init__(
        self,
        plan: Plan,
        call: Call,
        group: NativeShmGroup,
        placement: Placement,
        schedule_among: Callable[..., Schedule],
    ) -> None:
        self._plan, self._call, self._group, self._placement = plan, call, group, placement
        self._schedule_among, self._local_rank = schedule_among, placement.local_rank
        self._carrier_count = count_carriers(call, placement)
        self._divisor = call.divisor(placement.size)
        hosts = placement.ranks_by_host
        # The ranks that carry the same slice as this one. A rank beyond the carriers has none.
        carries = self._local_rank < self._carrier_count
        self._carriers = [ranks[self._local_rank] for ranks in hosts] if carries else []
        self._root_host = next(host for host, ranks in enumerate(hosts) if call.root in ranks)

    def allreduce(self, source: Array, result: Array) -> None:
        """Add a ring all-reduce. While one segment is on the network, the host reduces the next."""
        s, divisor = self._schedule_among(self._carriers or [self._placement.rank]), self._divisor
        round_bytes = self._placement.host_count * s.piece_bytes  # one piece of each chunk
        count = -(-self._slice_bytes(source) // (round_bytes * _SEGMENT_PIECES))
        segments = [*zip(split(source, count), split(result, count), strict=True)]
        pieces = _SEGMENT_PIECES if count > 1 else -(-self._slice_bytes(source) // round_bytes)

        def steps() -> Iterator[SendRecv]:
            # Once a segment's steps have all begun, those of earlier segments have all ended.
            for index, (terms, totals) in enumerate(segments):
                if index > 1:
                    self._gather_slices(segments[index - 2][1])
                own = self._reduce_to_slice(terms, self._own_slice(totals))
                if self._carriers:
                    yield from allreduce.ring_steps(s, own, own, divisor, pieces)
            if count > 1:
                self._gather_slices(segments[-2][1])

        s.pipeline(steps(), pieces)
        self._gather_slices(segments[-1][1])

    def allreduce_in_pairs(self, source: Array, result: Array) -> None:
        """Add an all-reduce by halving and doubling, which rounds less often than a long ring."""
        own = self._reduce_to_slice(source, self._own_slice(result))
        if self._carriers:
            s = self._schedule_among(self._carriers, stay_awake=True)
            allreduce.POINT_TO_POINT["halving-doubling"](s, own, own)
            self._plan.divide(own, self._divisor)
        self._gather_slices(result)

    def reduce(self, source: Array, result: Array) -> None:
        own = self._plan.keep_alive(np.empty_like(self._own_slice(source)))
        self._reduce_to_slice(source, own)
        if self._carriers:
            s = self._schedule_among(self._carriers)
            collectives.reduce(s, own, own, self._root_host, is_tree=False)
        local_ranks, root, nothing = self._placement.local_ranks, self._call.root, own[:0]
        if root in local_ranks:
            is_root = self._placement.rank == root
            sent = [own if rank == root else nothing for rank in local_ranks]
            received = [self._slice_of(result, i) if is_root else nothing for i in range(len(sent))]
            collectives.alltoallv(self._schedule_among(local_ranks), sent, received)

    def broadcast(self, source: Array, result: Array) -> None:
        local_ranks, own = self._placement.local_ranks, self._own_slice(result)
        if has_root := self._call.root in local_ranks:
            call = self._call._replace(root=local_ranks.index(self._call.root))
            self._group.add(self._plan, call, result, result, 1)
        if self._carriers:
            s = self._schedule_among(self._carriers)
            collectives.broadcast(s, own, self._root_host, is_tree=False)
        if not has_root:
            self._gather_slices(result)

    def allgather(self, source: Array, result: Array) -> None:
        chunks = split(result, self._placement.size)
        carried = [chunks[rank] for rank in self._carriers]
        collectives.allgather(self._schedule_among(self._carriers), source, carried)
        for chunk, block in zip(carried, split(result, len(carried)), strict=True):
            self._add_in_host("allgather", chunk, block)

    def reduce_scatter(self, source: Array, result: Array) -> None:
        hosts = self._placement.host_count
        totals = self._plan.keep_alive(np.empty(result.size * hosts, result.dtype))
        for block, total in zip(split(source, hosts), split(totals, hosts), strict=True):
            self._add_in_host("reduce_scatter", block, total)
        collectives.reduce_scatter(self._schedule_among(self._carriers), totals, result)

    def _slice_bytes(self, array: Array) -> int:
        return round_up(-(-array.nbytes // self._carrier_count), _CACHE_LINE)

    def _slice_of(self, array: Array, local_rank: int) -> Array:
        length = self._slice_bytes(array) // array.itemsize
        return array[local_rank * length : (local_rank + 1) * length]

    def _own_slice(self, array: Array) -> Array:
        return self._slice_of(array, self._local_rank)

    def _reduce_to_slice(self, source: Array, own: Array) -> Array:
        """Add the reduction of this rank's slice over its host into `own`, and return that."""
        self._add_in_host("reduce_scatter", source, own, self._slice_bytes(source))
        return own

    def _gather_slices(self, array: Array) -> None:
        self._add_in_host("allgather", self._own_slice(array), array, self._slice_bytes(array))

    def _add_in_host(
        self, collective: str, source: Array, result: Array, chunk_bytes: int = 0
    ) -> None:
        """Add a collective among this host's ranks. A mean is only summed here."""
        op = "sum" if self._call.op == "avg" else self._call.op
        call = Call(collective, self._call.dtype, max(source.nbytes, result.nbytes), op)
        self._group.add(self._plan, call, source, result, 1, chunk_bytes)
