"""Measuring latency and bandwidth between disjoint pairs of ranks, all at the same time."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from datetime import timedelta
from itertools import count
from typing import TYPE_CHECKING

import numpy as np

from allreduce_bench.analysis.links.table import Pair, Reading
from allreduce_bench.cases.case import Case
from allreduce_bench.cases.dtypes import Array
from allreduce_bench.comm.memory import allocate
from allreduce_bench.errors import BadInput
from allreduce_bench.host.counters import tcp_segments
from allreduce_bench.measure.links.rounds import Round
from allreduce_bench.measure.runner import Runner, started_backend
from allreduce_bench.rendezvous.gloo import new_gloo_group_on
from allreduce_bench.rendezvous.stores import with_prefix
from allreduce_bench.results.findings import Finding, Status
from allreduce_bench.world import SharedRefusal, World
from allreduce_bench.world.base import SendOrReceive

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store

_PINGS = 50
_TRANSFERS = 3
_MIN_TCP_SEGMENTS = 500  # Fewer show that the transfers were not sent over TCP, or were too small.
_CONNECT_SECONDS = 4  # Gloo waits five times as long for the first packet.
_STALL_SECONDS = 10
_MIN_BYTES_PER_SECOND = 500_000  # A transfer that is slower than this is given up.


class LinkMeter(ABC):
    """Measures the links between ranks. Every rank must call `measure`, even if in no pair."""

    def __init__(self, world: World, size_bytes: int) -> None:
        self._world, self._size_bytes = world, size_bytes
        self.findings: list[Finding] = []  # the problems that this rank saw

    @abstractmethod
    def measure(self, round_: Round, port: str) -> list[Reading]:
        """Return the readings that this rank took. `port` is its own on the round's rail."""

    def _own_pair(self, pairs: Sequence[Pair]) -> Pair | None:
        """Return the pair that this rank belongs to, if there is one."""
        return next((pair for pair in pairs if self._world.rank in pair), None)


class PointToPointMeter(LinkMeter):
    """A meter that uses the World's point-to-point messages, one direction at a time."""

    _ping_quantile = 0.5

    def __init__(self, world: World, size_bytes: int, is_a_sender: bool) -> None:
        super().__init__(world, size_bytes)
        self._payload = allocate(size_bytes if is_a_sender else 1)
        self._payload[:] = 1
        self._small_message = np.zeros(8, np.uint8)  # for pings and acknowledgements

    def measure(self, round_: Round, port: str) -> list[Reading]:
        pair, readings = self._own_pair(round_.pairs), []
        is_connected = self._connect(pair, port)
        if round_.is_under_load:
            self._world.barrier()
        if pair and is_connected:
            readings = self._measure_pair(pair, round_.is_under_load)
        self._world.sleeping_barrier()
        return readings

    def _connect(self, pair: Pair | None, port: str) -> bool:
        self._send, self._receive = self._world.point_to_point("links")
        return True

    def _measure_pair(self, pair: Pair, is_under_load: bool) -> list[Reading]:
        readings = []
        for source, destination in [pair] if is_under_load else [pair, (pair[1], pair[0])]:
            pings = [self._small_message] * (0 if is_under_load else _PINGS)
            ping_seconds = self._time_messages(source, destination, pings)
            before = tcp_segments()
            seconds = self._time_messages(source, destination, [self._payload] * _TRANSFERS)
            if seconds and is_under_load:
                gb_s = self._size_bytes / float(np.mean(seconds)) / 1e9
                readings.append(Reading(source, destination, gb_s=gb_s))
            elif seconds:
                sent, resent = np.subtract(tcp_segments(), before).tolist()
                latency_us = float(np.quantile(ping_seconds, self._ping_quantile)) / 2 * 1e6
                # Take the fastest: noise only slows a transfer, and a slow link slows them all.
                gb_s = self._size_bytes / min(seconds) / 1e9
                loss = resent / sent if sent >= _MIN_TCP_SEGMENTS else np.nan
                readings.append(Reading(source, destination, latency_us, gb_s, loss))
        return readings

    def _time_messages(
        self, source: int, destination: int, messages: Sequence[Array]
    ) -> list[float]:
        """Send each message. On the source, return the seconds until each was acknowledged."""
        seconds = []
        for message in messages:
            if self._world.rank == source:
                start = time.perf_counter()
                self._send(message, destination)
                self._receive(self._small_message, destination)
                seconds.append(time.perf_counter() - start)
            else:
                self._receive(message, source)
                self._send(self._small_message, source)
            self._world.progress.heartbeat()
        return seconds


class PinnedMeter(PointToPointMeter):
    """A meter that connects each pair anew over Gloo, on the ports of one TCP network.

    A pair that cannot connect, or that loses its connection, has no reading.
    """

    _ping_quantile = 0.1  # Gloo wakes a thread for each message, which may wait for a core.

    def __init__(self, world: World, size_bytes: int, is_a_sender: bool, store: "Store") -> None:
        super().__init__(world, size_bytes, is_a_sender)
        self._store, self._calls = store, count()

    def _connect(self, pair: Pair | None, port: str) -> bool:
        call = next(self._calls)
        if not pair:
            return False
        store, own = with_prefix(f"link {call} {pair}", self._store), pair.index(self._world.rank)
        try:
            group = new_gloo_group_on(port, store, own, 2, timedelta(seconds=_CONNECT_SECONDS))
        except BadInput:
            return False
        import torch

        patience = timedelta(seconds=_STALL_SECONDS + self._size_bytes / _MIN_BYTES_PER_SECOND)

        def waiting_for(start: str) -> SendOrReceive:
            method = getattr(group, start)
            return lambda values, _: method([torch.from_numpy(values)], 1 - own, 0).wait(patience)

        self._send, self._receive = waiting_for("send"), waiting_for("recv")
        return True

    def _measure_pair(self, pair: Pair, is_under_load: bool) -> list[Reading]:
        try:
            return super()._measure_pair(pair, is_under_load)
        except RuntimeError:
            return []


class BackendMeter(LinkMeter):
    """A meter that runs a checked all-reduce in each pair. Both directions get its busbw."""

    def __init__(self, world: World, size_bytes: int, backend: str) -> None:
        super().__init__(world, size_bytes)
        self._backend = backend

    def measure(self, round_: Round, port: str) -> list[Reading]:
        pair, readings = self._own_pair(round_.pairs), []
        active = self._world.split(0 if pair else None)
        if pair and active:
            pair_world = active.split_into_groups(pair[0])
            readings = self._measure_pair(pair, pair_world)
            pair_world.close()
            active.close()
        self._world.sleeping_barrier()
        return readings

    def _measure_pair(self, pair: Pair, pair_world: World) -> list[Reading]:
        """Time an all-reduce of 8 bytes for latency, and one of the full size for bandwidth."""
        cases = (Case().sized([size], 2) for size in (8, self._size_bytes))
        try:
            with started_backend(self._backend, pair_world) as backend:
                small, large = (
                    Runner(self._backend, backend, pair_world, "", steps, 1).measure(case).row
                    for case, steps in zip(cases, (_PINGS, _TRANSFERS), strict=True)
                )
        except SharedRefusal as refusal:
            self.findings.append(Finding("backend", "unknown", f"{self._backend}: {refusal}"))
            return []
        names = pair_world.hosts
        if len(set(names)) == 1:
            names = [f"{names[0]}:{rank}" for rank in sorted(pair)]
        for row in (small, large):
            if row.status != "ok":
                message = f"{self._backend} between {' and '.join(names)} is {row.status}"
                status: Status = "fail" if row.status == "wrong" else "unknown"
                finding = Finding(
                    "result", status, f"{message}: {row.note}", hosts=(*pair_world.hosts,)
                )
                self.findings.append(finding)
        if pair_world.rank or not (small.time_us and large.time_min_us and large.size_bytes):
            return []
        figures = (small.time_us, large.size_bytes / large.time_min_us / 1e3)
        return [Reading(*pair, *figures), Reading(pair[1], pair[0], *figures)]
