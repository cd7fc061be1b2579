"""What the rails together allow an all-reduce over the whole cluster."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from allreduce_bench.analysis.links.rail import RailVerdict
from allreduce_bench.analysis.links.share import link_share_finding
from allreduce_bench.analysis.links.verdict import LinkVerdict
from allreduce_bench.results.console import link_rate
from allreduce_bench.results.findings import Finding
from allreduce_bench.results.rows import CollectiveRow

_MIN_SHARE_OF_BYTES = 0.1  # A rail that carried less has had only control messages.
_MIN_SHARE_OF_BEST_RAIL = 0.5


class SweepRails:
    """The rails that have results. `has_rate_flag` says that --link-rate was given."""

    def __init__(self, verdict: LinkVerdict, has_rate_flag: bool) -> None:
        self._rails = [rail for rail in verdict.rails if rail.healthy_gb_s > 0]
        self._main_rails = [rail for rail in self._rails if rail in verdict.main_rails]
        self._has_rate_flag = has_rate_flag

    def __bool__(self) -> bool:
        return bool(self._main_rails)

    @property
    def slowest_gb_s(self) -> float:
        return min(float(np.nanmin(rail.gb_s)) for rail in self._main_rails)

    @property
    def most_gb_s(self) -> float:
        """What a host can send if it uses all of its rails."""
        return sum(rail.link_gb_s or rail.healthy_gb_s for rail in self._rails)

    @property
    def rail_gb_s(self) -> float:
        return max(rail.link_gb_s or rail.healthy_gb_s for rail in self._main_rails)

    def findings(
        self, rows: Sequence[CollectiveRow], sent: Mapping[str, int], host_gb_s: float
    ) -> Iterator[Finding]:
        """Judge a sweep, during which the first host's ports sent these bytes.

        It ends when the last rail has carried its share. `host_gb_s` is what one host reaches.
        """
        shares = self._shares(sent)
        limiting = min(shares, key=lambda rail: _limiting_gb_s(rail) / shares[rail])
        total = _limiting_gb_s(limiting) / shares[limiting]
        on_rails = f" on {'+'.join(rail.table.rail for rail in shares)}" if self._rails[1:] else ""
        source = f"a host can send {link_rate(total)}{on_rails}, from {self._source(limiting)}"
        yield link_share_finding(rows, total, source, host_gb_s)
        best = max(self._rails, key=lambda rail: rail.healthy_gb_s)
        if limiting not in self._main_rails and total < _MIN_SHARE_OF_BEST_RAIL * best.healthy_gb_s:
            name = best.table.rail
            message = (
                f"the all-reduce sent {shares[limiting]:.0%} of its bytes over "
                f"{limiting.table.rail}, which is slower than {name}, and so will your programs"
            )
            remedy = f"Set OMPI_MCA_btl_tcp_if_include={name} and GLOO_SOCKET_IFNAME={name}"
            yield Finding("setup", "warn", message, remedy=remedy, subject="rails")

    def _shares(self, sent: Mapping[str, int]) -> dict[RailVerdict, float]:
        """Return the share of the sweep's bytes that each rail carried, or on GPUs should carry."""
        if self._rails[0].table.is_of_gpus:
            # GPUs whose ports are not known may all share one.
            known = [rail for rail in self._rails if not rail.table.rail.startswith("gpu")]
            return dict.fromkeys(known or self._rails[:1], 1 / max(1, len(known)))
        counts = {rail: sent.get(rail.table.port_of(0), 0) for rail in self._rails}
        least = _MIN_SHARE_OF_BYTES * sum(counts.values())
        used = {rail: count for rail, count in counts.items() if count > least}
        return {rail: n / sum(used.values()) for rail, n in used.items()} or {
            self._main_rails[0]: 1
        }

    def _source(self, rail: RailVerdict) -> str:
        if rail.is_slow.any():
            return "the slowest pair"
        if not rail.given_gb_s:
            return "the best pairs"
        return (
            "--link-rate" if self._has_rate_flag and rail in self._main_rails else "the interfaces"
        )


def _limiting_gb_s(rail: RailVerdict) -> float:
    """Return what the rail should give. If it has a slow pair, which is a finding already, that."""
    return float(np.nanmin(rail.gb_s if rail.is_slow.any() else rail.expected_gb_s))
