"""Choosing the algorithm for a call, and adding its steps to a plan."""

import math
import os
from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np

from allreduce_bench import native
from allreduce_bench.cases.dtypes import Array, dtype_named, is_integer
from allreduce_bench.comm.calls import HALF_DTYPES, MESSAGE_CODES, REDUCTIONS, Call
from allreduce_bench.comm.counts import Counts
from allreduce_bench.comm.errors import CountsDiffer
from allreduce_bench.comm.hierarchical import SlicedCall, count_carriers
from allreduce_bench.comm.host.shared_memory import CannotShare
from allreduce_bench.comm.host.shm_group import NativeShmGroup, NumpyShmGroup
from allreduce_bench.comm.host.topology import Locality, find_locality
from allreduce_bench.comm.host.window import Window
from allreduce_bench.comm.memory import allocate, split
from allreduce_bench.comm.messages import allreduce, collectives
from allreduce_bench.comm.messages.agreement import MAX_PAYLOAD_BYTES, compare_calls
from allreduce_bench.comm.messages.schedule import SCRATCH_BYTES, Schedule
from allreduce_bench.comm.messages.transport import Transport
from allreduce_bench.comm.peers import Peers
from allreduce_bench.comm.placement import Placement
from allreduce_bench.comm.plan import Plan, new_plan
from allreduce_bench.comm.waiting import AWAKE_SECONDS, FailureMonitor, WaitPolicy
from allreduce_bench.comm.wide import WIDE_FORMS

SHM, HIERARCHICAL, RING = "shm", "hierarchical", "ring"
_RECURSIVE_DOUBLING = "recursive-doubling"  # the data travels in the round that compares the calls
_VIA_ALLREDUCE, _HALVING_DOUBLING = "via-allreduce", "halving-doubling"
# A half dtype is rounded at every hop. In a longer ring or chain, a partial sum would grow until
# the terms that are added to it are rounded away. Summing in pairs rounds only log2(hops) times.
_MAX_HOPS_FOR_HALF_DTYPES = 4
_TINY_BYTES_PER_HOP = 16 << 10  # below this, latency dominates a ring's time
_POLLS_BEFORE_YIELDING = 100
_BACKGROUND_SHM_AWAKE_SECONDS = 50e-6
_WIDE_BYTES_PER_RANK = 64 << 10  # so that a ring of many ranks still sends whole pieces


class Router:
    """Owns one rank's window and transport, and builds plans on them. Making one is collective."""

    def __init__(self, peers: Peers, placement: Placement) -> None:
        self._peers, self.placement = peers, placement
        self.rank, self.size = placement.rank, placement.size
        self.monitor = FailureMonitor(self.rank, peers.timeout)
        self.shm_group: NativeShmGroup | NumpyShmGroup | None = None
        self.transport: Transport | None = None
        self.why_no_window: str | None = None
        self._shares_hosts = placement.host_count < self.size
        if self._shares_hosts:
            try:
                self._make_shm_group()
            except CannotShare as reason:
                self.why_no_window = str(reason)
        polls = 0 if placement.is_oversubscribed else _POLLS_BEFORE_YIELDING
        self._may_sleep = WaitPolicy(self.monitor.check_message_wait, polls, AWAKE_SECONDS)
        # A message longer than a piece, as some algorithms send, stalls while its rank sleeps.
        self._stay_awake = WaitPolicy(self.monitor.check_message_wait, polls, math.inf)
        is_native = isinstance(self.shm_group, NativeShmGroup)
        self.needs_messages = self.size > 1 and not (is_native and placement.host_count == 1)
        if self.needs_messages:
            self.connect()

    def _make_shm_group(self) -> None:
        placement, local_size = self.placement, len(self.placement.local_ranks)
        own = [native.AVAILABLE, find_locality(os.sched_getaffinity(0))]
        available, localities = zip(*self._peers.allgather(own), strict=True)
        is_native = all(available)
        if any(available) and not is_native:  # they would lay the window out differently
            raise CannotShare("only some ranks have the C extension")
        part_bytes = (NativeShmGroup if is_native else NumpyShmGroup).part_bytes(local_size)
        self.monitor.window = window = Window(self._peers.allgather, placement, part_bytes)
        if local_size > 1 and is_native:
            local = [Locality(*localities[rank]) for rank in placement.local_ranks]
            self.shm_group = NativeShmGroup(window, placement, local, self.monitor)
        elif local_size > 1:
            self.shm_group = NumpyShmGroup(window, placement.local_rank, self._add_host_barrier)

    def connect(self) -> None:
        """Open the transport for messages, unless it is open. This is collective."""
        if not self.transport and self.size > 1:
            self.transport = self._peers.connect(self.placement)
            self.monitor.poll_remote_failure = self.transport.poll_failure

    def wait_in_background(self, is_in_background: bool) -> None:
        """Set whether waits sleep almost at once, which leaves the core to other work."""
        self._may_sleep.awake_seconds = 0 if is_in_background else AWAKE_SECONDS
        self._stay_awake.awake_seconds = 0 if is_in_background else math.inf
        if isinstance(self.shm_group, NativeShmGroup):
            seconds = _BACKGROUND_SHM_AWAKE_SECONDS if is_in_background else AWAKE_SECONDS
            self.shm_group.wait_policy.awake_seconds = seconds

    def new_plan(self) -> Plan:
        return self.transport.new_plan() if self.transport else new_plan()

    def choose_algorithm(self, call: Call) -> str:
        """Return the algorithm's name, which is the same on all ranks that make the same call."""
        if not self.needs_messages:
            return SHM
        if call.collective == "alltoallv":
            return "interleaved"
        if not call.size_bytes:
            return _RECURSIVE_DOUBLING
        if self.always_widens(call):
            dtype, parts = WIDE_FORMS[call.dtype]
            count = call.size_bytes // dtype_named(call.dtype).itemsize * parts
            call = call._replace(dtype=dtype.name, size_bytes=count * dtype.itemsize, op="sum")
        has_shm = self._shares_hosts and not self.why_no_window
        hops = self.placement.host_count if has_shm else self.size
        is_tiny = call.size_bytes <= min(_TINY_BYTES_PER_HOP * hops, MAX_PAYLOAD_BYTES)
        # Only in shared memory do the half dtypes accumulate in float32.
        needs_shm = has_shm and call.collective in REDUCTIONS and call.dtype in HALF_DTYPES
        needs_pairs = _needs_pairwise_sum(call, hops)
        if call.collective == "allreduce":
            if is_tiny and not needs_shm:
                return _RECURSIVE_DOUBLING
            if has_shm:
                return HIERARCHICAL if hops > 1 else SHM
            return _HALVING_DOUBLING if needs_pairs else RING
        if self._has_slices(call) and not (is_tiny or needs_pairs):
            return HIERARCHICAL
        if needs_shm or needs_pairs:
            return _VIA_ALLREDUCE
        if call.collective in ("broadcast", "reduce"):
            return "tree" if is_tiny else "chain"
        return "pairwise" if call.collective == "alltoall" else RING

    def _has_slices(self, call: Call) -> bool:
        """Return whether several ranks of each host can carry the call's data to the others."""
        is_native = isinstance(self.shm_group, NativeShmGroup)
        return (
            is_native and self.placement.host_count > 1 and count_carriers(call, self.placement) > 1
        )

    def always_widens(self, call: Call) -> bool:
        """Return whether the call is a mean that is summed in the wide form, whatever its data."""
        return self.needs_messages and call.op == "avg" and is_integer(dtype_named(call.dtype))

    def add_call(self, plan: Plan, call: Call, source: Array, result: Array) -> None:
        """Add the call, after the check that all ranks have made the same one.

        The plan of a float mean may raise SumMayOverflow. Then run one from `add_wide_mean`.
        """
        algorithm = self.choose_algorithm(call)
        averaged = source if call.op == "avg" else None
        if not self.needs_messages:
            self.add_allreduce(plan, call, source, result, SHM)
        elif not call.size_bytes:
            compare_calls(self._schedule(plan, call), call)
        elif self.always_widens(call):
            compare_calls(self._schedule(plan, call), call)
            self.add_wide_mean(plan, call, source, result)
        elif algorithm == _RECURSIVE_DOUBLING:
            plan.copy(compare_calls(self._schedule(plan, call), call, source, averaged), result)
            plan.divide(result, call.divisor(self.size))
        else:
            compare_calls(self._schedule(plan, call), call, averaged=averaged)
            add = self.add_allreduce if call.collective == "allreduce" else self._add_non_allreduce
            add(plan, call, source, result, algorithm)

    def add_alltoallv(
        self, plan: Plan, call: Call, source: Array, result: Array, counts: Counts
    ) -> None:
        """Add an all-to-all with these counts, after the check that all ranks' counts agree."""
        if self.size == 1:
            sent, received = plan.keep_alive(np.array(counts))
            plan.require_equal(sent, received, CountsDiffer)
            plan.copy(source, result)
        elif not self.needs_messages:
            assert isinstance(self.shm_group, NativeShmGroup)
            self.shm_group.add_alltoallv(plan, call, source, result, counts)
        else:
            words = np.array([counts.checksum(self.rank), 0], np.uint64).view(np.int64)
            checksum, zero = plan.keep_alive(words).reshape(2, 1)
            s = self._schedule(plan, call)
            plan.require_equal(compare_calls(s, call, checksum), zero, CountsDiffer)
            sides = zip((source, result), counts.starts(), strict=True)
            chunks = (np.split(array.view(np.uint8), starts[1:-1]) for array, starts in sides)
            collectives.alltoallv(s, *chunks)

    def add_wide_mean(self, plan: Plan, call: Call, source: Array, result: Array) -> None:
        """Add a mean that cannot overflow, in segments that fit the buffer for the wide form."""
        dtype, parts = WIDE_FORMS[call.dtype]
        chunks = split(source, self.size if call.collective == "reduce_scatter" else 1)
        scratch = self._wide_scratch.view(dtype)
        length = scratch.size // (parts * len(chunks))
        for start in range(0, result.size, length):
            means = result[start : start + length]
            terms = scratch[: means.size * parts * len(chunks)]
            wide_chunks = split(terms, len(chunks))
            for chunk, wide_chunk in zip(chunks, wide_chunks, strict=True):
                plan.widen(chunk[start : start + length], wide_chunk)
            sums = wide_chunks[self.rank] if call.collective == "reduce_scatter" else terms
            wide_sum = call._replace(dtype=dtype.name, size_bytes=terms.nbytes, op="sum")
            self.add_call(plan, wide_sum, terms, sums)
            if self._receives_reduction(call):
                plan.take_means(sums, means, self.size)

    def add_allreduce(
        self, plan: Plan, call: Call, source: Array, result: Array, algorithm: str
    ) -> None:
        """Add a named algorithm, without `compare_calls`. Native `shm` takes any collective."""
        if self.size == 1:
            plan.copy(source, result)
        elif algorithm == SHM:
            assert self.shm_group
            self.shm_group.add(plan, call, source, result, call.divisor(self.size))
        elif algorithm == HIERARCHICAL:
            self._add_hierarchical(plan, call, source, result)
        else:
            self._add_message_allreduce(plan, call, source, result, algorithm, ())

    def _add_message_allreduce(
        self, plan: Plan, call: Call, source: Array, result: Array, name: str, ranks: Sequence[int]
    ) -> None:
        if name == RING:
            s = self._schedule(plan, call, ranks)
            allreduce.ring(s, source, result, call.divisor(self.size))
        else:
            s = self._schedule(plan, call, ranks, stay_awake=True)
            allreduce.POINT_TO_POINT[name](s, source, result)
            plan.divide(result, call.divisor(self.size))

    def _add_hierarchical(self, plan: Plan, call: Call, source: Array, result: Array) -> None:
        """Reduce inside each host, all-reduce between the hosts, and share the result in each."""
        group, hosts = self.shm_group, self.placement.ranks_by_host
        name = _HALVING_DOUBLING if _needs_pairwise_sum(call, len(hosts)) else RING
        if self._has_slices(call):
            sliced = self._sliced(plan, call)
            (sliced.allreduce if name == RING else sliced.allreduce_in_pairs)(source, result)
            return
        if group:
            divisor = 1 if len(hosts) > 1 else call.divisor(self.size)
            group.add(plan, call._replace(collective="reduce"), source, result, divisor)
        if self.placement.local_rank == 0 and len(hosts) > 1:
            host_total, leaders = result if group else source, [ranks[0] for ranks in hosts]
            self._add_message_allreduce(plan, call, host_total, result, name, leaders)
        if group:
            group.add(plan, call._replace(collective="broadcast"), result, result, 1)

    def _sliced(self, plan: Plan, call: Call) -> SlicedCall:
        assert isinstance(self.shm_group, NativeShmGroup)
        schedule_among = partial(self._schedule, plan, call)
        return SlicedCall(plan, call, self.shm_group, self.placement, schedule_among)

    def _add_non_allreduce(
        self, plan: Plan, call: Call, source: Array, result: Array, algorithm: str
    ) -> None:
        s, collective = self._schedule(plan, call), call.collective
        if algorithm == _VIA_ALLREDUCE:
            whole = call._replace(collective="allreduce", root=0)
            total = plan.keep_alive(np.empty_like(source))
            if (algorithm := self.choose_algorithm(whole)) == _RECURSIVE_DOUBLING:
                algorithm = _HALVING_DOUBLING
            self.add_allreduce(plan, whole, source, total, algorithm)
            if self._receives_reduction(call):
                plan.copy(total if collective == "reduce" else split(total, s.size)[s.rank], result)
            return
        if algorithm == HIERARCHICAL:
            getattr(self._sliced(plan, call), collective)(source, result)
        elif collective == "broadcast":
            collectives.broadcast(s, result, call.root, is_tree=algorithm == "tree")
        elif collective == "reduce":
            collectives.reduce(s, source, result, call.root, is_tree=algorithm == "tree")
        elif collective == "alltoall":
            collectives.alltoall(s, source, result, is_in_place=np.may_share_memory(source, result))
        elif collective == "allgather":
            collectives.allgather(s, source, split(result, s.size))
        else:
            collectives.reduce_scatter(s, source, result)
        if self._receives_reduction(call):
            plan.divide(result, call.divisor(self.size))

    def _add_host_barrier(self, plan: Plan) -> None:
        compare_calls(self._schedule(plan, Call(), self.placement.local_ranks), Call())

    def _receives_reduction(self, call: Call) -> bool:
        is_root = self.rank == call.root
        return is_root if call.collective == "reduce" else call.collective in REDUCTIONS

    def _schedule(
        self, plan: Plan, call: Call, ranks: Sequence[int] = (), stay_awake: bool = False
    ) -> Schedule:
        """Return a Schedule among `ranks`, or among all ranks if none are given."""
        assert self.transport
        policy = self._stay_awake if stay_awake else self._may_sleep
        members = ranks or range(self.size)
        return Schedule(plan, self.transport, policy, self._scratch, self.rank, members, call.op)

    @cached_property
    def _scratch(self) -> Array:
        return allocate(SCRATCH_BYTES)

    @cached_property
    def _wide_scratch(self) -> Array:
        return allocate(max(SCRATCH_BYTES, self.size * _WIDE_BYTES_PER_RANK))

    def gather_signatures(self, own: Call) -> Array:
        """Exchange and return the signatures of all ranks' calls, after a Disagreement."""
        plan, signatures = self.new_plan(), np.zeros((self.size, 2), np.uint64)
        signatures[self.rank] = MESSAGE_CODES.encode(own)
        collectives.allgather(self._schedule(plan, own), signatures[self.rank], [*signatures])
        plan.run()
        return signatures

    def abandon(self, failure: str) -> None:
        """Report a failure to the ranks of this host, and to others that will pass it on."""
        if window := self.monitor.window:
            window.write_failure(failure)
        if self.transport:
            neighbours = {(self.rank + step) % self.size for step in (-1, 1)}
            partners = allreduce.recursive_doubling_partners(self.rank, self.size)
            self.transport.abandon(failure, neighbours.union(partners))

    def leave_window(self) -> None:
        if window := self.monitor.window:
            window.leave()

    def close(self) -> None:
        self.leave_window()
        if self.transport:
            self.transport.close()
        # Break the reference cycles through their callbacks, which would keep the memory mapped.
        self.shm_group = self.transport = self.monitor.window = None


def _needs_pairwise_sum(call: Call, hops: int) -> bool:
    is_a_sum = call.collective in REDUCTIONS and call.op in ("sum", "avg")
    return is_a_sum and call.dtype in HALF_DTYPES and hops > _MAX_HOPS_FOR_HALF_DTYPES
