"""Seeing whether anything but this job is using the hosts."""

import time
from collections.abc import Iterator

import psutil

from allreduce_bench.devices.driver import gpu_of_rank
from allreduce_bench.host.counters import port_counters
from allreduce_bench.results.console import link_rate
from allreduce_bench.results.findings import Finding
from allreduce_bench.world import World

# A host is busy only if it is so in both windows, since our own work may linger in the first.
_WINDOW_SECONDS = (0.2, 1.0)
_MAX_SHARE_OF_PORT = 0.1
_UNKNOWN_PORT_GB_S = 0.1
_MAX_SHARE_OF_CORES = _MAX_SHARE_OF_GPU = 0.3


def busy_findings(world: World, uses_gpus: bool) -> list[Finding]:
    """Let every rank sleep, and report each host that is still at work. Collective."""
    world.progress.enter("the check that the hosts are idle", "")
    busy = dict.fromkeys(world.hosts, "")
    for seconds in _WINDOW_SECONDS:
        world.sleeping_barrier()
        seen: dict[str, list[str]] = {}
        for host, own in zip(
            world.hosts, world.allgather(_watch(world, seconds, uses_gpus)), strict=True
        ):
            seen.setdefault(host, []).extend(own)
        if not (busy := {host: "; ".join(seen[host]) for host in busy if seen[host]}):
            break
    return [
        Finding(
            "idle",
            "unknown",
            f"{host} ({signs})",
            kind="BUSY",
            remedy="Run again when nothing else uses it",
            hosts=(host,),
            headline=f"Something else is using {host}: {signs}",
        )
        for host, signs in busy.items()
    ]


def _watch(world: World, seconds: float, uses_gpus: bool) -> list[str]:
    """Sleep, and return what was in use meanwhile: this rank's GPU, and on a leader its host."""
    facts, is_leader = world.facts[world.rank], world.local_rank == 0
    watches_ports = is_leader and world.host_count > 1
    before, began = port_counters() if watches_ports else {}, time.monotonic()
    cores_before = _core_seconds(world) if is_leader else 0.0
    time.sleep(seconds)
    seconds, signs = time.monotonic() - began, list[str]()
    if is_leader:
        signs += _busy_cores(world, (_core_seconds(world) - cores_before) / seconds)
    for port, now in port_counters().items() if watches_ports else ():
        if port in facts.ports and port in before:
            gb_s = max(now.since(before[port])[:2]) / seconds / 1e9
            if gb_s > _MAX_SHARE_OF_PORT * (facts.port_gb_s(port) or _UNKNOWN_PORT_GB_S):
                signs.append(f"{port} carries {link_rate(gb_s)} of other traffic")
    if uses_gpus:
        gpu = gpu_of_rank(world.gpu_index)
        if (share := gpu.vendor.read_busy_share(gpu.pci.address)) > _MAX_SHARE_OF_GPU:
            signs.append(f"GPU {gpu.pci.address} is in use {share:.0%} of the time")
    return signs


def _own_cores(world: World) -> frozenset[int]:
    return frozenset().union(*(world.facts[rank].cores for rank in world.local_ranks))


def _core_seconds(world: World) -> float:
    """Return how long the cores of this host's ranks have worked for any process."""
    cores = _own_cores(world)
    times = (one for core, one in enumerate(psutil.cpu_times(percpu=True)) if core in cores)
    return float(sum(one.user + one.nice + one.system for one in times))


def _busy_cores(world: World, busy: float) -> Iterator[str]:
    """Report other work on the cores of this host, even if it is in another container."""
    facts, cores = world.facts[world.rank], len(_own_cores(world))
    if cores - busy < (1 - _MAX_SHARE_OF_CORES) * min(cores, facts.cpu_quota):
        yield f"other processes use {busy:.1f} of the {cores} cores that the job has"
