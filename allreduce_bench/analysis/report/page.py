"""One self-contained HTML page, whose first screen is enough for a manager."""

import io
from base64 import b64encode
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from jinja2 import Environment, PackageLoader

from allreduce_bench.analysis.environment import facts_of
from allreduce_bench.analysis.report.highlights import highlights
from allreduce_bench.analysis.report.plots import Panel, View, history_panels, panels, render
from allreduce_bench.analysis.summary import Table, explained_table, summary_tables
from allreduce_bench.results.console import number
from allreduce_bench.results.findings import STATUSES, Finding, hosts_to_drain, verdict_of
from allreduce_bench.results.host_lists import fold_hosts
from allreduce_bench.results.parameters import parse_parameters
from allreduce_bench.results.reading import Results
from allreduce_bench.results.rows import CollectiveRow, LinkRow, Row, now
from allreduce_bench.results.timestamps import when
from allreduce_bench.units import counted
from allreduce_bench.version import VERSION

_MOST_HEADLINES = 5
_MOST_GAUGES = 6
_MOST_TABLE_ROWS = 300
_PICTURE_INCHES = 5.6
_VERDICTS = {"pass": "PASS", "warn": "PASS, with warnings", "unknown": "NOT JUDGED", "fail": "FAIL"}
_CHECK_NAMES = {
    "links": "Slowest link",
    "sweep": "All-reduce",
    "hosts": "Slowest host",
    "bisection": "Slowdown under load",
    "burn-in": "Burn-in",
    "baseline": "Against the baseline",
    "history": "Worst day",
}


@dataclass(frozen=True)
class ReportPage:
    results: Results
    findings: Sequence[Finding]
    history: Sequence[Row]  # for the time axis
    sources: Sequence[str] = ()
    advice: Sequence[Table] = ()
    link_gb_s: float | None = None

    def html(self, title: str) -> str:
        templates = Environment(
            loader=PackageLoader("allreduce_bench.analysis.report"),
            autoescape=True,
            trim_blocks=True,
        )
        # A line for each host alone, or each round of a burn-in, would bury the rest.
        rows = [row for row in self.results.rows if not _stage(row)]
        worst_first = sorted(self.findings, key=_weight, reverse=True)
        sentences = highlights(rows)
        tones: dict[str, str] = {}
        for found in worst_first:
            tones.setdefault(_sentence(found), found.status)
        tones |= dict.fromkeys(sentences, "note")
        status = verdict_of(self.findings)
        return templates.get_template("report.html.j2").render(
            title=title,
            version=VERSION,
            sources=self.sources,
            status=status,
            verdict=_VERDICTS[status],
            date=self._date(),
            cluster=self._cluster(),
            drain=fold_hosts(hosts_to_drain(self.findings)),
            gauges=[*_gauges(worst_first)][:_MOST_GAUGES],
            headlines=[*tones.items()][:_MOST_HEADLINES],
            findings=Table(
                "",
                ["status", "check", "finding"],
                [[f.status, f.check, str(f)] for f in worst_first],
            ),
            sentences=sentences + self.results.warnings[:10],
            plots=[(panel.title, _as_svg(panel)) for panel in self._panels(rows)],
            tables=[
                t
                for t in (self._hosts_alone(), explained_table(rows), *summary_tables(rows))
                if t.rows
            ],
            advice=self.advice,
            hardware=self._hardware(),
            commands=dict.fromkeys(filter(None, self._of_each_run("command"))),
            environment={
                name: value
                for name, value in facts_of(self.results).items()
                if not name.startswith("hosts.")
            },
            most_rows=_MOST_TABLE_ROWS,
        )

    def _of_each_run(self, key: str) -> list[Any]:
        return [facts[key] for facts in self.results.environments.values() if facts.get(key)]

    def _panels(self, rows: Sequence[Row]) -> Iterator[Panel]:
        rate = self.link_gb_s or next(reversed(self._of_each_run("link_gb_s")), None)
        if not rate:
            rate = next((f.expected for f in self.findings if f.check == "links"), None)
        yield from history_panels(self.history)
        yield from panels(rows, View(link_gb_s=rate, is_one_metric_each=True))

    def _date(self) -> str:
        stamps = {getattr(row, "timestamp", None) for row in self.results.rows}
        times = sorted(filter(None, map(when, stamps)))
        if not times:
            return f"Not recorded. This page was written on {now()[:10]}"
        if times[0].date() == times[-1].date():
            return f"{times[0]:%Y-%m-%d, %H:%M} UTC"
        return f"{times[0]:%Y-%m-%d} to {times[-1]:%Y-%m-%d}"

    def _hosts(self) -> dict[str, dict[str, Any]]:
        listed = (hosts for hosts in self._of_each_run("hosts") if isinstance(hosts, list))
        return {
            str(host.get("name")): host
            for hosts in listed
            for host in hosts
            if isinstance(host, dict)
        }

    def _cluster(self) -> str:
        hosts = self._hosts()
        names = hosts or {row.src for row in self.results.rows if isinstance(row, LinkRow)}
        if not names:
            ranks = max((getattr(row, "np", 0) for row in self.results.rows), default=0)
            return (
                f"Up to {counted(ranks, 'rank')}, on hosts not recorded"
                if ranks
                else "Not measured"
            )
        kinds = Counter(_gpus(host) or host.get("processor") for host in hosts.values())
        usual = f", with {kinds.most_common(1)[0][0]}" if kinds else ""
        return f"{counted(len(names), 'host')}: {fold_hosts(names)}{usual}"

    def _hardware(self) -> Table:
        alike: dict[tuple[str, ...], list[str]] = {}
        for name, host in self._hosts().items():
            ports = (_port(*port) for port in host.get("interfaces", {}).items())
            processor = f"{host.get('processor')}, {host.get('cores')} cores"
            cells = (processor, f"{host.get('memory_gib')} GiB", _gpus(host), "; ".join(ports))
            alike.setdefault((*cells, str(host.get("kernel"))), []).append(name)
        header = ["hosts", "processor", "memory", "GPUs", "network", "kernel"]
        lines = [
            [fold_hosts(names), *(cell or "-" for cell in cells)] for cells, names in alike.items()
        ]
        return Table("", header, lines)

    def _hosts_alone(self) -> Table:
        inside = {
            parse_parameters(row.parameters).get("host"): row.busbw_gb_s
            for row in self.results.rows
            if isinstance(row, CollectiveRow)
        }
        memory: dict[str, float] = next(reversed(self._of_each_run("memory_gb_s")), {})
        lines = [[host, number(rate), number(inside.get(host))] for host, rate in memory.items()]
        return Table("Each host alone", ["host", "memory(GB/s)", "all-reduce busbw(GB/s)"], lines)


def _weight(found: Finding) -> tuple[int, bool, bool]:
    return STATUSES.index(found.status), found.drains, found.expected is not None


def _sentence(found: Finding) -> str:
    text = str(found)
    return f"{found.headline or text[:1].upper() + text[1:]}."


def _stage(row: Row) -> str | None:
    return parse_parameters(getattr(row, "parameters", None)).get("stage")


def _port(name: str, facts: dict[str, Any]) -> str:
    is_real = facts.get("mbit_s") and facts.get("is_physical", True)
    speed = f"{facts['mbit_s'] / 1000:g} Gbit/s" if is_real else "speed unknown"
    return f"{name}: {speed}" + (f", MTU {facts['mtu']}" if facts.get("mtu") else "")


def _gpus(host: dict[str, Any]) -> str:
    return ", ".join(f"{count} × {name}" for name, count in Counter(host.get("gpus", ())).items())


def _gauges(worst_first: Sequence[Finding]) -> Iterator[tuple[str, str, str, str]]:
    """Of each check, the worst figure beside what was expected of it."""
    by_check: dict[str, list[Finding]] = {}
    for found in worst_first:
        if found.value is not None and found.limit:
            by_check.setdefault(found.check, []).append(found)
    for check, findings in by_check.items():
        worst = [found for found in findings if found.status == findings[0].status]
        found = min(worst, key=lambda f: (f.value or 0) / (f.limit or 1))
        unit = "times" if found.unit == "ratio" else found.unit
        expected = f"{'at most' if found.limit_is_maximum else 'at least'} {number(found.limit)}"
        if found.expected:
            expected = f"{number(found.expected)} ({expected})"
        yield (
            _CHECK_NAMES.get(check, check),
            expected,
            f"{number(found.value)} {unit}",
            found.status,
        )


def _as_svg(panel: Panel) -> str:
    picture = io.BytesIO()
    render([panel], picture, "svg", View(width_inches=_PICTURE_INCHES))
    return b64encode(picture.getvalue()).decode()
