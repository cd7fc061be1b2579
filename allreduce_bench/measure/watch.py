"""Watching the hosts round each stage of a check: their ports' counters, and whether they idle."""

import threading
import time
from collections.abc import Callable, Sequence

from allreduce_bench.analysis.links.disturbances import (
    PortRecord,
    discount,
    is_a_speed_fault,
    port_findings,
)
from allreduce_bench.analysis.links.verdict import LinkVerdict
from allreduce_bench.host import counters, network
from allreduce_bench.measure.busy import busy_findings
from allreduce_bench.measure.links.fabric_survey import FabricSurvey
from allreduce_bench.results.findings import Finding
from allreduce_bench.world import World

_POLL_SECONDS = 1.0


class HostWatch:
    """Looks for what could explain a stage's faults. Its methods are collective.

    A flap can end the job, so `warn` is told of it at once, on the host where it happens.
    """

    def __init__(self, world: World, uses_gpus: bool, warn: Callable[[str], None]) -> None:
        self._world, self._uses_gpus, self._warn = world, uses_gpus, warn
        self._busy = busy_findings(world, uses_gpus)
        self._unreported = list(self._busy)
        self._named: set[tuple[str | None, str | None, tuple[str, ...]]] = set()
        self._ports = _ports_to_watch(world)
        self._management_ports = _ports_of_slower_networks(world) if world.rank == 0 else set()
        self._counters, self._segments = counters.port_counters(), counters.tcp_segments()
        self._changes = {port: counters.state_changes(port) for port in self._ports}
        self._flaps: dict[str, list[float]] = {}  # by port, the time of each change of state
        self._lock, self._has_stopped = threading.Lock(), threading.Event()
        if self._ports:
            threading.Thread(target=self._keep_polling, daemon=True).start()

    def stop(self) -> None:
        self._has_stopped.set()

    def review(
        self, stage: str, findings: Sequence[Finding], fabric: FabricSurvey | None = None
    ) -> list[Finding]:
        """End a stage. Return what disturbed it, and its findings as judged in that light.

        If the stage measured a `fabric`, that shows which networks are not the main ones.
        """
        world = self._world
        if fabric:
            self._management_ports |= _ports_off_main_rails(fabric.verdict())
        records = [
            record._replace(is_main=(record.host, record.port) not in self._management_ports)
            for own in world.gather(self._end_stage())
            for record in own
        ]
        of_ports = list(port_findings(records, stage, findings))
        # A GPU's figure may still show our own work, so it is read only to explain a fault.
        reads_gpus = self._uses_gpus and world.broadcast(any(map(is_a_speed_fault, findings)))
        known = {found.hosts for found in self._busy}
        new = [one for one in busy_findings(world, reads_gpus) if one.hosts not in known]
        self._busy, self._unreported = self._busy + new, self._unreported + new
        found = [*self._unreported, *discount([*findings, *of_ports], [*self._busy, *of_ports])]
        self._unreported = []
        return [one for one in found if not self._is_a_repeat(one)]

    def _is_a_repeat(self, found: Finding) -> bool:
        """Return whether an earlier stage has already named this host's port as lossy."""
        if found.kind != "LOSSY" and found.check != "retransmits":
            return False
        is_repeat = (found.kind, found.subject, found.hosts) in self._named
        is_explained = found.check == "retransmits" and bool(self._named)
        self._named.add((found.kind, found.subject, found.hosts))
        return is_repeat or is_explained

    def _end_stage(self) -> list[PortRecord]:
        """Return what each of this host's ports has counted since the last stage ended."""
        if not self._ports:
            return []
        self._poll()
        with self._lock:
            flaps, self._flaps = self._flaps, {}
        before, self._counters = self._counters, counters.port_counters()
        earlier, self._segments = self._segments, counters.tcp_segments()
        segments = (self._segments[0] - earlier[0], self._segments[1] - earlier[1])
        host, records = self._world.hosts[self._world.rank], []
        for port in self._ports:
            # A port that has gone is recorded with no traffic, for the sake of its flaps.
            grown = self._counters.get(port, before[port]).since(before[port])
            self._counters.setdefault(port, before[port])
            counts = grown.packets, grown.errors, grown.drops
            records.append(PortRecord(host, port, *counts, flaps.get(port, []), segments))
        return records

    def _keep_polling(self) -> None:
        while not self._has_stopped.wait(_POLL_SECONDS):
            self._poll()

    def _poll(self) -> None:
        with self._lock:
            for port in self._ports:
                before, self._changes[port] = self._changes[port], counters.state_changes(port)
                if (changes := self._changes[port] - before) > 0:
                    if port not in self._flaps:
                        host = self._world.hosts[self._world.rank]
                        self._warn(f"the link of {host} {port} has just gone down or come up")
                    self._flaps.setdefault(port, []).extend([time.time()] * changes)


def _ports_of_slower_networks(world: World) -> set[tuple[str, str]]:
    """Return the host and name of each port whose network reports less than the highest speed."""
    hosts, speeds = [world.facts[leader] for leader in world.leaders], dict[str, float]()
    for host in hosts:
        speeds |= {port: max(speeds.get(port, 0), host.port_gb_s(port)) for port in host.ports}
    slower = [port for port, speed in speeds.items() if 0 < speed < max(speeds.values())]
    return {(host.host, port) for host in hosts for port in slower}


def _ports_off_main_rails(verdict: LinkVerdict) -> set[tuple[str, str]]:
    tables = (rail.table for rail in verdict.rails if rail not in verdict.main_rails)
    return {(host, table.port_of(at)) for table in tables for at, host in enumerate(table.names)}


def _ports_to_watch(world: World) -> list[str]:
    """Return a leader's ports to other hosts, with those that have no address, as in a bond."""
    if world.local_rank or world.host_count == 1:
        return []
    own = world.facts[world.rank].ports
    return [port for port in counters.port_counters() if port in own or network.is_plugged_in(port)]
