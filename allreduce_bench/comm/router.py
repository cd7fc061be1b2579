"""Choosing how a call is carried out, and adding that to a plan."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from allreduce_bench import native
from allreduce_bench.cases.dtypes import Array, dtype_named, is_integer
from allreduce_bench.comm.calls import HALF_DTYPES, REDUCTIONS, Call
from allreduce_bench.comm.host.native_team import NativeTeam
from allreduce_bench.comm.host.numpy_team import NumpyTeam
from allreduce_bench.comm.host.window import NoWindow, Window
from allreduce_bench.comm.memory import allocate, split
from allreduce_bench.comm.messages import collectives
from allreduce_bench.comm.messages.agreement import MOST_CARRIED_BYTES, agree
from allreduce_bench.comm.messages.allreduce import POINT_TO_POINT, partners, ring
from allreduce_bench.comm.messages.schedule import SCRATCH_BYTES, Schedule
from allreduce_bench.comm.messages.transport import Transport
from allreduce_bench.comm.peers import Peers
from allreduce_bench.comm.placement import Placement
from allreduce_bench.comm.plan import Plan, new_plan
from allreduce_bench.comm.watch import AWAKE_SECONDS, Patience, Watch
from allreduce_bench.comm.wide import WIDE_FORMS

SHM, HIERARCHICAL, RING = "shm", "hierarchical", "ring"
_CARRIED = "recursive-doubling"  # by the round of agreement
_VIA_ALLREDUCE, _HALVING_DOUBLING = "via-allreduce", "halving-doubling"
# A half dtype is rounded at every hop. In a longer ring or chain, a partial sum would grow until
# the terms that are added to it are rounded away. Summing in pairs rounds only log2(hops) times.
_MOST_HOPS_FOR_HALVES = 4
# Below this per hop of a ring, latency rules.
_TINY_BYTES_PER_HOP = 16 << 10
_POLLS_BEFORE_YIELDING = 100
_WIDE_BYTES_PER_RANK = 64 << 10  # so that a ring of many ranks still sends whole pieces


class Router:
    """One rank's window and connections. Making one is collective, and so is `connect`."""

    def __init__(self, peers: Peers, placement: Placement) -> None:
        self._peers, self._place = peers, placement
        self.rank, self.size = placement.rank, placement.size
        self.watch = Watch(self.rank, peers.timeout)
        self.team: NativeTeam | NumpyTeam | None = None
        self.transport: Transport | None = None
        self.why_no_window: str | None = None
        self._shares_hosts = placement.host_count < self.size
        if self._shares_hosts:
            self._form_team()
        polls = 0 if placement.is_oversubscribed else _POLLS_BEFORE_YIELDING
        self._patience = Patience(self.watch.await_message, polls, AWAKE_SECONDS)
        # Only pieces keep moving while a rank sleeps, and some algorithms send longer messages.
        self._never_asleep = Patience(self.watch.await_message, polls, math.inf)
        is_native = isinstance(self.team, NativeTeam)
        self.needs_messages = self.size > 1 and not (is_native and placement.host_count == 1)
        if self.needs_messages:
            self.connect()

    def _form_team(self) -> None:
        place, members = self._place, self._place.local_ranks
        # Ranks that differ in this would lay the window out differently.
        is_native = all(builds := self._peers.allgather(native.AVAILABLE))
        if any(builds) and not is_native:
            self.why_no_window = "only some ranks have the C extension"
            return
        try:
            window = self.new_window(
                (NativeTeam if is_native else NumpyTeam).part_bytes(len(members))
            )
        except NoWindow as reason:
            self.why_no_window = str(reason)
            return
        self.watch.window = window
        if len(members) > 1 and is_native:
            self.team = NativeTeam(
                window, self.rank, members, self.watch, not place.is_oversubscribed
            )
        elif len(members) > 1:
            self.team = NumpyTeam(window, members.index(self.rank), self._add_host_barrier)

    def new_window(self, part_bytes: int) -> Window:
        return Window(self._peers.allgather, self.rank, self._place.local_ranks, part_bytes)

    def connect(self) -> None:
        if not self.transport and self.size > 1:
            self.transport = self._peers.connect(self._place.host_count > 1)
            self.watch.listen = self.transport.heard_failure

    def wait_in_background(self, is_in_background: bool) -> None:
        """Beside other work, a wait should sleep at once."""
        self._patience.awake_seconds = 0 if is_in_background else AWAKE_SECONDS
        self._never_asleep.awake_seconds = 0 if is_in_background else math.inf
        if self.team:
            self.team.wait_in_background(is_in_background)

    def new_plan(self) -> Plan:
        return self.transport.new_plan() if self.transport else new_plan()

    def choose(self, call: Call) -> str:
        """The same on all ranks that make the same call."""
        if not self.needs_messages:
            return SHM
        if not call.moves_data:
            return _CARRIED
        if self.always_widens(call):
            dtype, parts = WIDE_FORMS[call.dtype]
            count = call.size_bytes // dtype_named(call.dtype).itemsize * parts
            call = _sum_of(call, dtype.name, count * dtype.itemsize)
        has_teams = self._shares_hosts and not self.why_no_window
        hops = self._place.host_count if has_teams else self.size
        is_tiny = call.size_bytes <= min(_TINY_BYTES_PER_HOP * hops, MOST_CARRIED_BYTES)
        # Only in a window do the half dtypes accumulate in float32.
        needs_teams = has_teams and call.collective in REDUCTIONS and call.dtype in HALF_DTYPES
        needs_pairs = _needs_pairs(call, hops)
        if call.collective == "allreduce":
            if is_tiny and not needs_teams:
                return _CARRIED
            if has_teams:
                return HIERARCHICAL if hops > 1 else SHM
            return _HALVING_DOUBLING if needs_pairs else RING
        if needs_teams or needs_pairs:
            return _VIA_ALLREDUCE
        if call.collective in ("broadcast", "reduce"):
            return "tree" if is_tiny else "chain"
        return "pairwise" if call.collective == "alltoall" else RING

    def always_widens(self, call: Call) -> bool:
        """Say whether the call is a mean that is summed in the wide form, whatever its values."""
        return self.needs_messages and call.op == "avg" and is_integer(dtype_named(call.dtype))

    def add(self, plan: Plan, call: Call, source: Array, result: Array) -> None:
        """Add the call, after the check that all ranks have made the same one.

        The plan of a float mean may end with SumMayOverflow. Run that of `add_wide_mean` then.
        """
        algorithm = self.choose(call)
        averaged = source if call.op == "avg" and call.moves_data else None
        if not self.needs_messages:
            self.add_allreduce(plan, call, source, result, SHM)
        elif self.always_widens(call) and call.moves_data:
            agree(self._schedule(plan, call), call)
            self.add_wide_mean(plan, call, source, result)
        elif algorithm == _CARRIED and call.moves_data:
            total = agree(self._schedule(plan, call), call, source, averaged)
            assert total is not None
            plan.copy(total, result)
            plan.divide(result, call.divisor(self.size))
        else:
            agree(self._schedule(plan, call), call, averaged=averaged)
            if call.collective == "allreduce" and call.moves_data:
                self.add_allreduce(plan, call, source, result, algorithm)
            elif call.moves_data:
                self._add_other(plan, call, source, result, algorithm)

    def add_wide_mean(self, plan: Plan, call: Call, source: Array, result: Array) -> None:
        """Add a mean that cannot overflow, in segments that fit the buffer for the wide form."""
        dtype, parts = WIDE_FORMS[call.dtype]
        chunks = split(source, self.size if call.collective == "reduce_scatter" else 1)
        room = self._wide_scratch.view(dtype)
        length = room.size // (parts * len(chunks))
        for start in range(0, result.size, length):
            means = result[start : start + length]
            terms = room[: means.size * parts * len(chunks)]
            wide_chunks = split(terms, len(chunks))
            for chunk, wide_chunk in zip(chunks, wide_chunks, strict=True):
                plan.widen(chunk[start : start + length], wide_chunk)
            sums = wide_chunks[self.rank] if call.collective == "reduce_scatter" else terms
            self.add(plan, _sum_of(call, dtype.name, terms.nbytes), terms, sums)
            if self._gets_total(call):
                plan.take_means(sums, means, self.size)

    def add_allreduce(
        self, plan: Plan, call: Call, source: Array, result: Array, algorithm: str
    ) -> None:
        """By a named algorithm, with no check of its own. A NativeTeam takes any collective."""
        if self.size == 1:
            plan.copy(source, result)
        elif algorithm == SHM:
            assert self.team
            self.team.add(plan, call, source, result, call.divisor(self.size))
        elif algorithm == HIERARCHICAL:
            self._add_hierarchical(plan, call, source, result)
        elif algorithm == RING:
            ring(self._schedule(plan, call), source, result, call.divisor(self.size))
        else:
            s = self._schedule(plan, call, patience=self._never_asleep)
            POINT_TO_POINT[algorithm](s, source, result)
            plan.divide(result, call.divisor(self.size))

    def _add_hierarchical(self, plan: Plan, call: Call, source: Array, result: Array) -> None:
        """Sum inside each host, then between their first ranks, and copy back out."""
        leaders, divisor = self._place.leaders, call.divisor(self.size)
        if self.team:
            in_host = 1 if len(leaders) > 1 else divisor
            self.team.add(plan, call._replace(collective="reduce"), source, result, in_host)
        if self.rank in leaders and len(leaders) > 1:
            held = result if self.team else source
            if _needs_pairs(call, len(leaders)):
                s = self._schedule(plan, call, leaders, self._never_asleep)
                POINT_TO_POINT[_HALVING_DOUBLING](s, held, result)
                plan.divide(result, divisor)
            else:
                ring(self._schedule(plan, call, leaders), held, result, divisor)
        if self.team:
            self.team.add(plan, call._replace(collective="broadcast"), result, result, 1)

    def _add_other(
        self, plan: Plan, call: Call, source: Array, result: Array, algorithm: str
    ) -> None:
        s, collective = self._schedule(plan, call), call.collective
        gets_total = self._gets_total(call)
        if algorithm == _VIA_ALLREDUCE:
            whole = call._replace(collective="allreduce", root=0)
            total = plan.own(np.empty_like(source))
            way = self.choose(whole)
            way = _HALVING_DOUBLING if way == _CARRIED else way
            self.add_allreduce(plan, whole, source, total, way)
            if gets_total:
                plan.copy(total if collective == "reduce" else split(total, s.size)[s.rank], result)
            return
        if collective == "broadcast":
            collectives.broadcast(s, result, call.root, is_tree=algorithm == "tree")
        elif collective == "reduce":
            collectives.reduce(s, source, result, call.root, is_tree=algorithm == "tree")
        elif collective == "alltoall":
            collectives.alltoall(s, source, result, is_in_place=np.may_share_memory(source, result))
        else:
            getattr(collectives, collective)(s, source, result)
        if gets_total:
            plan.divide(result, call.divisor(self.size))

    def _add_host_barrier(self, plan: Plan) -> None:
        agree(self._schedule(plan, Call(), self._place.local_ranks), Call())

    def _gets_total(self, call: Call) -> bool:
        is_root = self.rank == call.root
        return is_root if call.collective == "reduce" else call.collective in REDUCTIONS

    def _schedule(
        self,
        plan: Plan,
        call: Call,
        members: Sequence[int] | None = None,
        patience: Patience | None = None,
    ) -> Schedule:
        assert self.transport
        place = (self.rank, members or range(self.size))
        return Schedule(
            plan, self.transport, patience or self._patience, self._scratch, *place, call.op
        )

    @cached_property
    def _scratch(self) -> Array:
        return allocate(SCRATCH_BYTES)

    @cached_property
    def _wide_scratch(self) -> Array:
        return allocate(max(SCRATCH_BYTES, self.size * _WIDE_BYTES_PER_RANK))

    def signatures_of_all(self, own: Call) -> Array:
        """After a Disagreement, on every rank."""
        signatures = np.zeros((self.size, 2), np.uint64)
        signatures[self.rank] = own.signature
        plan = self.new_plan()
        collectives.allgather(
            self._schedule(plan, own), signatures[self.rank], signatures.reshape(-1)
        )
        plan.run()
        return signatures

    def abandon(self, failure: str) -> None:
        """Tell the ranks of this host, and those that will pass it on to the rest."""
        if window := self.watch.window:
            window.note_failure(failure)
        if self.transport:
            neighbours = {(self.rank + step) % self.size for step in (-1, 1)}
            self.transport.abandon(failure, neighbours.union(partners(self.rank, self.size)))

    def leave_window(self) -> None:
        if window := self.watch.window:
            window.leave()

    def close(self) -> None:
        self.leave_window()
        if self.transport:
            self.transport.close()
        # Its functions and ours refer to each other, which would keep the memory mapped.
        self.team = self.transport = self.watch.window = None


def _needs_pairs(call: Call, hops: int) -> bool:
    is_a_sum = call.collective in REDUCTIONS and call.op in ("sum", "avg")
    return is_a_sum and call.dtype in HALF_DTYPES and hops > _MOST_HOPS_FOR_HALVES


def _sum_of(mean: Call, dtype: str, size_bytes: int) -> Call:
    return mean._replace(dtype=dtype, size_bytes=size_bytes, op="sum")
