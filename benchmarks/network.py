"""Hosts joined at 1 Gbit/s: the test cluster of network namespaces. Needs root."""

import shlex
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks.harness import Figures, Targets, bench, interleave, launch, rows_of, table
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


def link(targets: Targets, launches: int) -> None:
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
    table(
        ["hosts", "link (GB/s)", "cpu busbw", "Open MPI busbw"],
        ([str(hosts), rate, found["cpu"], found["mpi"]] for hosts, found in gb_s.items()),
    )
    for hosts, found in gb_s.items():
        targets.hold(f"cpu busbw / link on {hosts} hosts", found["cpu"] / rate, 0.95, 1)
        targets.hold(f"the same in the best launch on {hosts} hosts", highest[hosts] / rate, most=1)


def slow_hosts(targets: Targets, launches: int) -> None:
    def accused() -> list[str]:
        output = launch(across(cluster, 4, bench("links")), exit_codes=(0, 1)).output
        return [line.split(" (")[0] for line in output.splitlines() if line.startswith("SLOW")]

    with cluster_of(4) as cluster:
        with cluster.slow_host("node3", "500mbit"):
            node_named = accused() == ["SLOW NODE: node3"]
        with cluster.slow_link("node2", "node4", "500mbit"):
            link_named = accused() == ["SLOW LINK: node2 node4"]
        clean = sum(not accused() for _ in range(launches))
    targets.hold("a host at half speed is named, and nothing else", node_named, 1)
    targets.hold("a link at half speed is named, and nothing else", link_named, 1)
    targets.hold(f"share of {launches} healthy runs that name nobody", clean / launches, 1)
