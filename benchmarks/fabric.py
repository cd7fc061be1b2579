"""Large fabrics, which are simulated, and healthy namespace hosts with two rails."""

import tempfile
from pathlib import Path

from allreduce_bench.analysis.links.runs import link_rows
from benchmarks.harness import Figures, bench, interleave, launch
from benchmarks.network import across, cluster_of
from benchmarks.report import Report
from tests.support.fabric import Fabric, simulate
from tests.support.results import save

TRIALS = {(8, 32): 200, (33, 256): 200, (257, 1023): 40, (1024, 1024): 20, (1025, 4096): 12}


def simulation(report: Report, launches: int) -> None:
    found = {hosts: simulate(hosts, trials, seed=hosts[1]) for hosts, trials in TRIALS.items()}
    accused, exact, _ = map(sum, zip(*found.values(), strict=True))
    trials = sum(TRIALS.values())
    report.hold(f"share of {trials} planted faults that are named exactly", exact / trials, 0.99)
    report.hold(f"share of {trials} healthy fabrics that are accused", accused / trials, most=0.01)
    report.hold("rounds for 1,024 hosts, the most", found[1024, 1024][2], most=30)


def large_report(report: Report, launches: int) -> None:
    def cost(arguments: str) -> Figures:
        finished = launch(bench(arguments), (0, 1))
        assert "SLOW PORT" in finished.output + (page.read_text() if page.exists() else "")
        return {"seconds": finished.seconds, "MB": finished.peak_bytes / 1e6}

    fabric = Fabric(1024, 32)
    fabric.plant("port")
    with tempfile.TemporaryDirectory() as folder:
        rows, page = Path(folder, "links.csv"), Path(folder, "report.html")
        save(rows, link_rows(fabric.survey().tables, "r1", 1 << 28, "nccl"))
        commands = {
            "`links --from`": lambda: cost(f"links --from {rows}"),
            "`report`": lambda: cost(f"report {rows} -o {page}"),
        }
        for name, found in interleave(commands, launches).items():
            report.hold(
                f"seconds of {name} for 1,024 hosts with 8 rails", found["seconds"], most=10
            )
            report.hold(f"MB of {name} for the same", found["MB"], most=500)


def two_rails(report: Report, launches: int) -> None:
    passes = 0
    with cluster_of(4) as cluster:
        for run in range(launches):
            with (
                cluster.second_rail("1gbit" if run else "200mbit"),
                tempfile.TemporaryDirectory() as out,
            ):
                finished = launch(across(cluster, 4, bench(f"accept --out {out}")), (0, 1))
            has_passed = finished.output.rstrip().endswith("\nPASS")
            print("PASS" if has_passed else finished.output, flush=True)
            passes += has_passed
    what = f"share of {launches} healthy runs that pass, one with a slower second rail"
    report.hold(what, passes / launches, 1)
