"""Hosts joined at 1 Gbit/s: the test cluster of network namespaces. Needs root."""

import json
import re
import shlex
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path

from allreduce_bench.results.console import fold_hosts
from allreduce_bench.units import MIB, counted
from benchmarks.harness import Figures, bench, interleave, launch, rows_of
from benchmarks.report import Report
from tests.support.cluster import Cluster, why_no_namespaces


@contextmanager
def cluster_of(size: int) -> Iterator[Cluster]:
    if problem := why_no_namespaces():
        sys.exit(f"this section needs a test cluster, but {problem}")
    with tempfile.TemporaryDirectory() as folder, Cluster(folder, size) as cluster:
        yield cluster


def across(cluster: Cluster, hosts: int, command: list[object]) -> list[object]:
    """`command` with one rank on each of the first `hosts`."""
    return [*cluster.on().split(), *command, *shlex.split(cluster.flags(*[1] * hosts))]


def link(report: Report, launches: int) -> None:
    def one_way() -> Figures:
        rows, _ = rows_of(across(cluster, 2, bench("links --size 16M")))
        return {"rate": max(float(row["gb_s"]) for row in rows)}

    def busbw(hosts: int) -> Figures:
        command = bench("--backend mpi,cpu --sizes 16M --steps 3 --warmup-steps 1")
        rows, _ = rows_of(across(cluster, hosts, command))
        found = {row["backend"]: float(row["busbw_gb_s"]) for row in rows}
        highest[hosts] = max(highest.get(hosts, 0), found["cpu"])
        return found

    highest: dict[int, float] = {}
    with cluster_of(3) as cluster:
        gb_s = interleave({"link": one_way, 2: lambda: busbw(2), 3: lambda: busbw(3)}, launches)
    rate = gb_s.pop("link")["rate"]
    report.table(
        ["Hosts", "Link", "`cpu`", "Open MPI"],
        ([str(hosts), rate, found["cpu"], found["mpi"]] for hosts, found in gb_s.items()),
    )
    for hosts, found in gb_s.items():
        report.hold(
            f"`cpu` busbw at 16 MiB ÷ a 1 Gbit/s link, {hosts} hosts", found["cpu"] / rate, 0.95, 1
        )
        report.hold(f"the same in the best launch on {hosts} hosts", highest[hosts] / rate, most=1)


def rails(report: Report, launches: int) -> None:
    def both_rails() -> Figures:
        rows, _ = rows_of(across(cluster, 2, bench("links --size 16M")))
        names = {row["rail"] for row in rows}
        assert len(names) == 2, names
        best = (max(float(row["gb_s"]) for row in rows if row["rail"] == name) for name in names)
        return {"rate": sum(best)}

    def rates(ranks: int) -> Figures:
        command = bench("--backend mpi,cpu --in-place --sizes 16M --steps 5")
        rows, _ = rows_of(
            [*cluster.on().split(), *command, *shlex.split(cluster.flags(ranks, ranks))]
        )
        columns = ("algbw_gb_s", "busbw_gb_s")
        return {(row["backend"], name): float(row[name]) for row in rows for name in columns}

    with cluster_of(2) as cluster, cluster.second_rail():
        contestants = {ranks: partial(rates, ranks) for ranks in (1, 2, 4)}
        gb_s = interleave({"links": both_rails, **contestants}, launches)
    rate = gb_s.pop("links")["rate"]
    shown = [("cpu", "algbw_gb_s"), ("cpu", "busbw_gb_s"), ("mpi", "busbw_gb_s")]
    report.table(
        ["Ranks a host", "Both rails", "`cpu` algbw", "`cpu` busbw", "Open MPI busbw"],
        ([str(ranks), rate, *(found[key] for key in shown)] for ranks, found in gb_s.items()),
    )
    # busbw also counts what stays inside a host. What crosses between two hosts is algbw.
    for ranks, found in gb_s.items():
        what = f"`cpu`'s rate between two hosts ÷ both rails, {counted(ranks, 'rank')} a host"
        report.hold(what, found["cpu", "algbw_gb_s"] / rate, 0.9)


def busiest_port(report: Report, launches: int) -> None:
    def over_prediction(hosts: int) -> Figures:
        command = bench("--backend cpu --skew 3 --sizes 24M --steps 3 --warmup-steps 1")
        (row,), _ = rows_of(across(cluster, hosts, command))
        received = 24 * MIB * 3 / (hosts + 2) * (hosts - 1)  # by rank 0, from the others
        return {"ratio": float(row["time_us"]) / 1e6 / (received / (1e9 / 8))}

    with cluster_of(6) as cluster, ExitStack() as stack:
        for host in cluster.hosts:  # This limits what each port receives too.
            stack.enter_context(cluster.slow_host(host, cluster.rate))
        found = interleave({hosts: partial(over_prediction, hosts) for hosts in (4, 6)}, launches)
    for hosts, figures in found.items():
        what = f"a skewed `alltoallv`'s time ÷ what its busiest port needs, {hosts} hosts"
        report.hold(what, figures["ratio"], 0.85, 1.15)


def accept(report: Report, launches: int) -> None:
    def outcome(flags: str = "") -> list[str]:
        with tempfile.TemporaryDirectory() as folder:
            command = across(cluster, 6, bench(f"accept --out {folder} {flags}"))
            finished = launch(command, exit_codes=(0, 1))
            drain = json.loads(Path(folder, "findings.json").read_text())["drain"]
        seconds.append(finished.seconds)
        lines = re.findall(r"^(?:SLOW|NOT MEASURED|DRAIN|PASS|FAIL)[^(\n]*", finished.output, re.M)
        found = sorted(re.sub(r"(EVERYWHERE).*", r"\1", line).strip() for line in lines)
        print(f"{finished.seconds:4.0f} s  {'; '.join(found)}", flush=True)
        return [*found, *drain]

    def slowed(*hosts: str) -> AbstractContextManager[object]:
        stack = ExitStack()
        for host in hosts:
            stack.enter_context(cluster.slow_host(host, "500mbit"))
        return stack

    def drained(kind: str, *hosts: str) -> list[str]:
        return [f"DRAIN: {fold_hosts(hosts)}", "FAIL", *(f"{kind}: {h}" for h in hosts), *hosts]

    seconds: list[float] = []
    with cluster_of(6) as cluster:
        half = cluster.hosts[3:]
        for what, fault, flags, wanted in (
            ("a host at half speed", partial(slowed, "node3"), "", drained("SLOW NODE", "node3")),
            ("half of the hosts", partial(slowed, *half), "", drained("SLOW NODE", *half)),
            (
                "a link",
                partial(cluster.slow_link, "node2", "node4", "500mbit"),
                "",
                ["FAIL", "SLOW LINK: node2 node4"],
            ),
            (
                "an uplink at a fifth",
                partial(cluster.rack, half, "200mbit"),
                "",
                ["FAIL", "SLOW BETWEEN: node[1-3] node[4-6]"],
            ),
            (
                "an unplugged host",
                partial(cluster.unplugged, "node5"),
                "",
                drained("NOT MEASURED", "node5"),
            ),
            ("every link", slowed, "--link-rate 2gbit", ["FAIL", "SLOW EVERYWHERE"]),
        ):
            with fault():
                report.hold(f"{what} is named, and nothing else", outcome(flags) == wanted, 1)
        passes = sum(outcome() == ["PASS"] for _ in range(launches))
    report.hold(f"share of {launches} healthy runs that pass", passes / launches, 1)
    report.hold("seconds for six hosts, the longest run", max(seconds), most=120)
