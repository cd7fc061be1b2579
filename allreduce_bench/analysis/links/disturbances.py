"""Judging the ports' counters, and setting aside the faults that a flap or another job explains."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime, timezone
from statistics import median_low
from typing import NamedTuple

from allreduce_bench.analysis import group_by
from allreduce_bench.results.console import fold_hosts
from allreduce_bench.results.findings import Finding
from allreduce_bench.units import counted

_SPEED_CHECKS = ("hosts", "gpu-rate", "links", "uplinks", "sweep", "burn-in", "baseline")
# A port is lossy above these shares of its packets, and this many times the median port's share.
_MAX_SHARES = {"errors": 1e-6, "drops": 1e-3}
_MAX_SHARE_SENT_AGAIN = 0.005
_FACTOR_ABOVE_USUAL = 10
_MIN_COUNT = 10
_MIN_PACKETS = 10_000  # An idle port drops frames of protocols that the host does not speak.
_MAX_TIMES_SHOWN = 4


class PortRecord(NamedTuple):
    """What one port counted in one stage."""

    host: str
    port: str
    packets: int
    errors: int
    drops: int
    flap_times: Sequence[float]  # when its link went down or came up
    tcp_segments: tuple[int, int]  # its whole host's: those sent, and those sent again
    is_main: bool = True  # A fault on a management port does not keep a host from training.


def clock_time(unix_time: float | None = None) -> str:
    when = (
        datetime.fromtimestamp(unix_time, timezone.utc) if unix_time else datetime.now(timezone.utc)
    )
    return f"{when:%H:%M:%S} UTC"


def port_findings(
    records: Sequence[PortRecord], stage: str, findings: Sequence[Finding]
) -> Iterator[Finding]:
    """Report the ports that flapped or lost packets in a stage, which has these findings so far."""
    slow = {host for found in findings if is_a_speed_fault(found) for host in found.hosts}
    for peers in group_by(records, lambda record: record.port).values():
        flapping = [record for record in peers if record.flap_times]
        # If most hosts lost their link, it is their switch that went down.
        yield from (_flap(record, stage, 2 * len(flapping) <= len(peers)) for record in flapping)
        used = [one for one in peers if one.packets >= _MIN_PACKETS and not one.flap_times]
        yield from _lossy_ports(used, "errors", stage)
        # A slow port's queue overflows under our own load.
        yield from (one for one in _lossy_ports(used, "drops", stage) if one.hosts[0] not in slow)
    is_explained = slow or any(record.flap_times for record in records)
    if not is_explained:
        yield from _retransmitting_hosts({r.host: r.tcp_segments for r in records}, stage)


def _flap(record: PortRecord, stage: str, drains: bool) -> Finding:
    times = list(dict.fromkeys(map(clock_time, record.flap_times)))
    when = ", ".join(times[:_MAX_TIMES_SHOWN]) + " and later" * (len(times) > _MAX_TIMES_SHOWN)
    what = f"its link changed state {counted(len(record.flap_times), 'time')} in {stage}, at {when}"
    return Finding(
        "ports",
        "fail",
        f"{record.host} {record.port} ({what})",
        kind="FLAPPING",
        subject=record.port,
        hosts=(record.host,),
        drains=drains and record.is_main,
        headline=f"Port {record.host} {record.port} flaps: {what}",
    )


def _outliers(shares: Sequence[float], least: float) -> Iterator[tuple[int, float]]:
    """Yield the index of each share that is far above the usual one, and the limit."""
    limit = max(least, _FACTOR_ABOVE_USUAL * median_low(shares)) if shares else least
    return ((index, limit) for index, share in enumerate(shares) if share > limit)


def _lossy_ports(peers: Sequence[PortRecord], counter: str, stage: str) -> Iterator[Finding]:
    """Report those of one rail's ports that count far more errors or drops than the others."""
    shares = [getattr(record, counter) / record.packets for record in peers]
    for index, limit in _outliers(shares, _MAX_SHARES[counter]):
        record = peers[index]
        if (count := getattr(record, counter)) >= _MIN_COUNT:
            what = (
                f"{count:,} {counter} in {record.packets:,} packets, in {stage}, by {clock_time()}"
            )
            yield Finding.against_limit(
                "ports",
                f"{record.host} {record.port} ({what})",
                value=100 * shares[index],
                limit=100 * limit,
                limit_is_maximum=True,
                unit=f"% {counter}",
                kind="LOSSY",
                subject=record.port,
                hosts=(record.host,),
                drains=record.is_main,
                headline=f"Port {record.host} {record.port} loses packets: {what}",
            )


def _retransmitting_hosts(segments: dict[str, tuple[int, int]], stage: str) -> Iterator[Finding]:
    """Warn of hosts that sent many segments again. The loss may be anywhere on their paths."""
    shares = {
        host: again / sent for host, (sent, again) in segments.items() if sent >= _MIN_PACKETS
    }
    if hosts := [[*shares][at] for at, _ in _outliers([*shares.values()], _MAX_SHARE_SENT_AGAIN)]:
        worst = max(map(shares.__getitem__, hosts))
        message = f"{fold_hosts(hosts)} sent up to {worst:.1%} of the TCP segments again in {stage}"
        remedy = "Look for a full uplink, or run `links` to find a lossy port"
        yield Finding("retransmits", "warn", message, remedy=remedy, hosts=tuple(hosts))


def is_a_speed_fault(found: Finding) -> bool:
    is_of_speed = found.check in _SPEED_CHECKS or found.unit == "% drops"
    return found.status == "fail" and is_of_speed and found.kind != "WRONG"


def discount(findings: Sequence[Finding], causes: Sequence[Finding]) -> list[Finding]:
    """Set aside each speed fault that involves a host which is busy or flapping, among `causes`.

    It drains nobody. After a flap it is a warning, as the flap is the fault. A busy host's speed
    is unknown.
    """
    busy, flapping = (
        {host for found in causes if found.kind == kind for host in found.hosts}
        for kind in ("BUSY", "FLAPPING")
    )

    def discounted(found: Finding) -> Finding:
        for hosts, state in ((flapping, "flapping"), (busy, "busy")):
            involved = hosts.intersection(found.hosts or hosts)
            if involved and is_a_speed_fault(found):
                text = found.headline or found.detail
                reason = f"{fold_hosts(involved)} {'were' if len(involved) > 1 else 'was'} {state}"
                return replace(
                    found,
                    status="warn" if hosts is flapping else "unknown",
                    detail=f"not judged, since {reason}: {text}",
                    kind=None,
                    headline=None,
                    drains=False,
                )
        return found

    return list(map(discounted, findings))
