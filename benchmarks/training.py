"""Training on 2 workers."""

import csv
import statistics
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path

from benchmarks.harness import OPEN_MPI, Figures, interleave, printed, ratio, rows_of
from benchmarks.library import TORCHRUN
from benchmarks.network import across, cluster_of
from benchmarks.report import Report

RESNET = "--model ResNet50 --batch-size 4 --num-warmup-batches 2 --num-batches-per-iter 1"
# Both quiet Horovod's polling thread, which has no core of its own here.
TUNED_HOROVOD = {"HOROVOD_CYCLE_TIME": "100", "OMPI_MCA_mpi_yield_when_idle": "1"}
SMALL = "--batch-size 128 --num-warmup-batches 3 --num-batches-per-iter 4 --num-iters 5"
# Servers are ranks too, so each of these launches has 2 workers.
LAUNCHES_OF_RANKS = (
    "-np 2 --strategy independent,allreduce,multi-worker,sma,pair-averaging",
    "-np 3 --strategy ps-sync,ps-async",
)
LAUNCH_OF_TOWERS = "-np 1 --strategy towers,towers-ps"
ASYNCHRONOUS = ("ps-async", "pair-averaging")
SYNCHRONOUS = ("allreduce", "multi-worker", "sma", "ps-sync")
# By loop and model: the batch size, the steps of warm-up, and those of each of 5 iterations.
PLAIN_LOOPS = {
    ("DDP", "TinyGPT"): (32, 10, 25),
    ("Horovod", "SmallCNN"): (32, 10, 18),
}


def train(arguments: str) -> list[object]:
    return [OPEN_MPI / "python", "-m", "model_bench", *arguments.split()]


def img_sec(command: list[object], **environment: str) -> Figures:
    (row,), _ = rows_of(command, **environment)
    return {"img/sec": float(row["img_sec"])}


def training(report: Report, launches: int) -> None:
    ways = {"independent": "--strategy independent"}
    ways |= {name: f"--backend {name}" for name in ("cpu", "horovod")}
    horovodrun = [OPEN_MPI / "horovodrun", "-np", 2]
    runs = {
        name: partial(img_sec, [*horovodrun, *train(f"{RESNET} --num-iters 5 {flags}")])
        for name, flags in ways.items()
    }
    runs["tuned horovod"] = partial(runs["horovod"], **TUNED_HOROVOD)
    rates = {name: found["img/sec"] for name, found in interleave(runs, launches).items()}
    report.table(["ResNet50, batch 4", "img/sec per worker"], rates.items())
    report.hold("cpu ÷ independent", ratio(rates["cpu"], rates["independent"]), 0.95)
    leads = {name: ratio(rates["cpu"], rates[name]) for name in ("horovod", "tuned horovod")}
    report.table(["cpu's lead over", "ratio"], leads.items())
    report.hold("cpu ÷ horovod at its best settings", min(leads.values()), 1.25)


def plain_loops(report: Report, launches: int) -> None:
    """Both loops have one thread a rank."""
    mpirun = [OPEN_MPI / "mpirun", "-np", 2, "--bind-to", "none", OPEN_MPI / "python"]
    starts = {"DDP": (TORCHRUN, "torch-gloo"), "Horovod": (mpirun, "horovod")}
    runs = {}
    for (loop, model), (batch, warm_up, steps) in PLAIN_LOOPS.items():
        start, backend = starts[loop]
        flags = f"--model {model} --backend {backend} --batch-size {batch} --num-iters 5 "
        flags += f"--num-warmup-batches {warm_up} --num-batches-per-iter {steps}"
        plain = [f"benchmarks.programs.plain_{loop.lower()}", model, batch, warm_up, 5 * steps]
        runs[loop, model, "ours"] = partial(img_sec, [*start, "-m", "model_bench", *flags.split()])
        runs[loop, model, "plain"] = printed([*start, "-m", *plain])
    found = interleave(runs, launches)
    rates = {
        f"{loop}, {model}": (found[loop, model, "ours"]["img/sec"], found[loop, model, "plain"][0])
        for loop, model in PLAIN_LOOPS
    }
    report.table(
        ["Samples a second per worker", "`model_bench`", "Plain loop"],
        ([name, *pair] for name, pair in rates.items()),
    )
    for name, pair in rates.items():
        report.hold(f"{name}: `model_bench` ÷ a plain loop", ratio(*pair), 0.95, 1.05)


def overlap(report: Report, launches: int) -> None:
    with cluster_of(2) as cluster:
        runs = {
            way: partial(
                img_sec, across(cluster, 2, train(f"{RESNET} --num-iters 3 --overlap {way}"))
            )
            for way in ("on", "off")
        }
        rates = {way: found["img/sec"] for way, found in interleave(runs, launches).items()}
    report.table(["overlap, 2 hosts at 1 Gbit/s", "img/sec per worker"], rates.items())
    report.hold("overlap on ÷ off", ratio(rates["on"], rates["off"]), 1.1)


def strategies(report: Report, launches: int) -> None:
    runs = {
        (state, flags): partial(_strategy_rates, f"--model {model} {SMALL} {flags}")
        for state, model, lists in (
            ("healthy", "SmallCNN", (*LAUNCHES_OF_RANKS, LAUNCH_OF_TOWERS)),
            ("slowed", "tests.support.models:slow_on_rank_1", LAUNCHES_OF_RANKS),
        )
        for flags in lists
    }
    rates = {
        (name, state, whose): rate
        for (state, _), figures in interleave(runs, launches).items()
        for (name, whose), rate in figures.items()
    }
    columns = [(state, whose) for whose in ("total", "rank 0") for state in ("healthy", "slowed")]
    report.table(
        ["img/sec", *(f"{whose}, {state}" for state, whose in columns)],
        (
            [name, *(rates.get((name, *column)) for column in columns)]
            for name in dict.fromkeys(name for name, _, _ in rates)
        ),
    )
    for names, limits in ((ASYNCHRONOUS, {"least": 0.9}), (SYNCHRONOUS, {"most": 0.5})):
        for name in names:
            kept = ratio(rates[name, "slowed", "rank 0"], rates[name, "healthy", "rank 0"])
            report.hold(f"{name}: rank 0's rate beside a slowed worker ÷ healthy", kept, **limits)


def _strategy_rates(arguments: str) -> Figures:
    seconds = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        samples = Path(folder, "samples.csv")
        rows, _ = rows_of(train(f"{arguments} --samples {samples}"))
        for step in csv.DictReader(samples.read_text().splitlines()):
            if step["rank"] == "0":
                seconds[step["case"].split()[1]].append(float(step["time_us"]) / 1e6)
    rates = {(row["strategy"], "total"): float(row["total_img_sec"]) for row in rows}
    for row in rows if int(rows[0]["np"]) > 1 else ():
        step_seconds = statistics.fmean(seconds[row["strategy"]])
        rates[row["strategy"], "rank 0"] = int(row["batch_size"]) / step_seconds
    return rates
