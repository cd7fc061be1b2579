"""The report: one self-contained HTML page, with the verdict on its first screen."""

from base64 import b64encode
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from textwrap import shorten
from typing import Any

from jinja2 import Environment, PackageLoader

from allreduce_bench.analysis import group_by
from allreduce_bench.analysis.environment import environment_summary
from allreduce_bench.analysis.links.load import uplink_table
from allreduce_bench.analysis.report import plots
from allreduce_bench.analysis.report.highlights import highlights
from allreduce_bench.analysis.series import parameters_of
from allreduce_bench.analysis.summary import TitledTable, step_breakdown_table, summary_tables
from allreduce_bench.results.console import fold_hosts, number
from allreduce_bench.results.findings import STATUSES, Finding, hosts_to_drain, verdict_of
from allreduce_bench.results.reading import Results
from allreduce_bench.results.rows import CollectiveRow, LinkRow, Row, now, parse_timestamp
from allreduce_bench.units import counted
from allreduce_bench.version import VERSION

_MAX_HEADLINES = 5
_MAX_TABLE_ROWS = 300
_PLOT_WIDTH_INCHES = 5.6
_VERDICTS = {"pass": "PASS", "warn": "PASS, with warnings", "unknown": "NOT JUDGED", "fail": "FAIL"}
_CHECK_NAMES = {
    "links": "Slowest link",
    "sweep": "All-reduce",
    "hosts": "Slowest host",
    "bisection": "Slowdown under load",
    "burn-in": "Burn-in",
    "baseline": "Against the baseline",
    "history": "Worst day",
    "ports": "Port counters",
    "uplinks": "Uplinks under load",
    "idle": "Idle hosts",
    "result": "Right results",
}


@dataclass(frozen=True)
class ReportPage:
    """The contents of a report, which `html` renders."""

    results: Results
    findings: Sequence[Finding]
    history: Sequence[Row]  # for the plot of rates over time
    sources: Sequence[str] = ()  # the names of the files that were read
    advice: Sequence[TitledTable] = ()
    link_gb_s: float | None = None

    def html(self, title: str) -> str:
        loader = PackageLoader("allreduce_bench.analysis.report")
        templates = Environment(loader=loader, autoescape=True, trim_blocks=True)
        # The rows of `accept` for each host alone, or each round of a burn-in, would bury the rest.
        rows = [row for row in self.results.rows if not parameters_of(row).get("stage")]
        worst_first = sorted(self.findings, key=_severity, reverse=True)
        commands = dict.fromkeys(map(str, self._metadata_values("command")))
        is_acceptance = bool(commands) and all("accept" in one.split()[3:4] for one in commands)
        sentences = list(highlights(rows, can_repeat=not is_acceptance))
        headlines: dict[str, str] = {}  # each with its CSS class
        for found in worst_first:
            headlines.setdefault(_headline(found), found.status)
        headlines |= dict.fromkeys(sentences, "note")
        status = verdict_of(self.findings)
        all_findings = [[found.status, found.check, str(found)] for found in worst_first]
        tables = (*self._acceptance_tables(), step_breakdown_table(rows), *summary_tables(rows))
        facts = environment_summary(self.results)
        return templates.get_template("report.html.j2").render(
            title=title,
            version=VERSION,
            sources=self.sources,
            status=status,
            verdict=_VERDICTS[status],
            date=self._describe_dates(),
            cluster=self._describe_cluster(),
            drain=fold_hosts(hosts_to_drain(self.findings)),
            key_figures=list(_key_figures(worst_first)),
            headlines=[*headlines.items()][:_MAX_HEADLINES],
            findings=TitledTable("", ["status", "check", "finding"], all_findings),
            sentences=sentences + self.results.warnings[:10],
            plots=[(panel.title, _as_svg(panel)) for panel in self._panels(rows)],
            tables=[table for table in tables if table.rows],
            advice=self.advice,
            hardware=self._hardware_table(),
            commands=commands,
            environment={name: facts[name] for name in facts if not name.startswith("hosts.")},
            max_rows=_MAX_TABLE_ROWS,
        )

    def _metadata_values(self, key: str) -> list[Any]:
        """Return the JSON value of this key from each launch whose metadata has one."""
        return [facts[key] for facts in self.results.environments.values() if facts.get(key)]

    def _panels(self, rows: Sequence[Row]) -> Iterator[plots.Panel]:
        """Yield the plots, with the link rate that was given, saved or else found healthy."""
        rate = self.link_gb_s or next(reversed(self._metadata_values("link_gb_s")), None)
        rate = rate or next((f.expected for f in self.findings if f.check == "links"), None)
        options = plots.PlotOptions(link_gb_s=rate, one_metric_per_panel=True)
        yield from plots.history_panels(self.history)
        yield from plots.result_panels(rows, options)
        yield from plots.burn_in_panels(self.results.rows)

    def _describe_dates(self) -> str:
        stamps = {getattr(row, "timestamp", None) for row in self.results.rows}
        times = sorted(filter(None, map(parse_timestamp, stamps)))
        if not times:
            return f"Not recorded. This page was written on {now()[:10]}"
        if times[0].date() == times[-1].date():
            return f"{times[0]:%Y-%m-%d, %H:%M} UTC"
        return f"{times[0]:%Y-%m-%d} to {times[-1]:%Y-%m-%d}"

    def _host_facts(self) -> dict[str, dict[str, Any]]:
        """Return the JSON metadata of each host, by its name."""
        lists = (hosts for hosts in self._metadata_values("hosts") if isinstance(hosts, list))
        records = (host for hosts in lists for host in hosts if isinstance(host, dict))
        return {str(host.get("name")): host for host in records}

    def _describe_cluster(self) -> str:
        hosts = self._host_facts()
        names = hosts or {row.src for row in self.results.rows if isinstance(row, LinkRow)}
        if not names:
            ranks = max((getattr(row, "np", 0) for row in self.results.rows), default=0)
            unnamed = f"Up to {counted(ranks, 'rank')}, on hosts that were not recorded"
            return unnamed if ranks else "Not measured"
        kinds = Counter(_describe_gpus(host) or host.get("processor") for host in hosts.values())
        usual = f", with {kinds.most_common(1)[0][0]}" if kinds else ""
        return f"{counted(len(names), 'host')}: {fold_hosts(names)}{usual}"

    def _hardware_table(self) -> TitledTable:
        """Return one row for each set of hosts with the same hardware."""
        hosts = self._host_facts()
        alike = group_by(hosts, lambda name: _hardware_cells(hosts[name]))
        header = ["hosts", "processor", "memory", "GPUs", "network", "kernel"]
        lines = [[fold_hosts(names), *cells] for cells, names in alike.items()]
        return TitledTable("", header, lines)

    def _acceptance_tables(self) -> Iterator[TitledTable]:
        """Yield the rates inside each host, and those of the uplinks, which only metadata has."""
        collectives = (row for row in self.results.rows if isinstance(row, CollectiveRow))
        busbw = {parameters_of(row).get("host"): row.busbw_gb_s for row in collectives}
        memory: dict[str, float] = next(reversed(self._metadata_values("memory_gb_s")), {})
        lines = [[host, number(rate), number(busbw.get(host))] for host, rate in memory.items()]
        header = ["host", "memory(GB/s)", "all-reduce busbw(GB/s)"]
        yield TitledTable("Each host alone", header, lines)
        with suppress(KeyError, TypeError, ValueError):  # Saved facts may be damaged.
            uplinks = next(reversed(self._metadata_values("uplinks")), ())
            yield TitledTable("Each uplink under load", *uplink_table(uplinks))


def _severity(found: Finding) -> tuple[int, bool, bool]:
    """Return a sort key by status, then by whether it drains hosts, then by having figures."""
    return STATUSES.index(found.status), found.drains, found.expected is not None


def _headline(found: Finding) -> str:
    """Return a finding as a sentence for the top of the page."""
    text = str(found)
    return f"{found.headline or text[:1].upper() + text[1:]}."


def _hardware_cells(host: dict[str, Any]) -> tuple[str, ...]:
    processor = f"{host.get('processor')}, {host.get('cores')} cores"
    ports = "; ".join(_describe_port(*port) for port in host.get("interfaces", {}).items())
    cells = (
        processor,
        f"{host.get('memory_gib')} GiB",
        _describe_gpus(host),
        ports,
        host.get("kernel"),
    )
    return tuple(str(cell or "-") for cell in cells)


def _describe_port(name: str, facts: dict[str, int]) -> str:
    is_real = facts.get("mbit_s") and facts.get("is_physical", True)
    speed = f"{facts['mbit_s'] / 1000:g} Gbit/s" if is_real else "speed unknown"
    return f"{name}: {speed}" + (f", MTU {facts['mtu']}" if facts.get("mtu") else "")


def _describe_gpus(host: dict[str, Any]) -> str:
    return ", ".join(f"{count} × {name}" for name, count in Counter(host.get("gpus", ())).items())


def _key_figures(worst_first: Sequence[Finding]) -> Iterator[tuple[str, str, str, str]]:
    """Yield the name, expected value, measured value and status of each check's worst finding.

    A check that has no figure gets a row only if it did not pass.
    """
    for check, findings in group_by(worst_first, lambda found: found.check).items():
        name = _CHECK_NAMES.get(check, check.capitalize())
        failing = [found for found in findings if found.fails]
        shown = failing or [found for found in findings if found.value is not None] or findings
        worst = [found for found in shown if found.status == shown[0].status]
        with_figures = [found for found in worst if found.value is not None and found.limit]
        if with_figures and worst[0].status != "unknown":
            found = min(with_figures, key=_margin)
            measured = f"{number(found.value)} {'times' if found.unit == 'ratio' else found.unit}"
            limit = f"{'at most' if found.limit_is_maximum else 'at least'} {number(found.limit)}"
            expected = f"{number(found.expected)} ({limit})" if found.expected else limit
            name = "Packet loss" if found.kind == "LOSSY" else name
            yield name, expected, measured, found.status
        elif failing:
            name = name.removeprefix("Slowest ").capitalize()
            yield (
                name,
                "no fault",
                shorten(worst[0].message, 110, placeholder=" ..."),
                worst[0].status,
            )


def _margin(found: Finding) -> float:
    """Return a sort key that is lowest for the figure that is furthest on the wrong side."""
    share = (found.value or 0) / (found.limit or 1)
    return 2 - share if found.limit_is_maximum else share


def _as_svg(panel: plots.Panel) -> str:
    """Return a panel as an SVG image in base64."""
    options = plots.PlotOptions(width_inches=_PLOT_WIDTH_INCHES)
    return b64encode(plots.render([panel], "svg", options)).decode()
