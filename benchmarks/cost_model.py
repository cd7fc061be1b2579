"""The cost model's predictions from the default sweep, against measured ResNet50."""

import tempfile
from pathlib import Path

from allreduce_bench.analysis.cost_model import CostModel
from allreduce_bench.analysis.series import sweep_series
from allreduce_bench.cases.fusion import Fusion
from allreduce_bench.cases.models import model_tensors
from allreduce_bench.results.reading import read_results
from benchmarks.harness import Figures, bench, interleave, launch, times
from benchmarks.report import Report

PACKINGS = {"unfused": ("", Fusion()), "fused": ("--fuse", Fusion("all"))}


def prediction(report: Report, launches: int) -> None:
    def sweep() -> Figures:
        launch(bench(f"--backend mpi,cpu --csv {saved}"))
        return {}

    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, "sweeps.csv")
        runs = {
            name: times(bench(f"--backend mpi,cpu --model ResNet50 {flag}"), "backend")
            for name, (flag, _) in PACKINGS.items()
        }
        measured = interleave({"sweep": sweep, **runs}, launches)
        models = {
            s.settings["backend"]: CostModel(s) for s in sweep_series(read_results([saved]).rows)
        }
    counts = model_tensors("ResNet50")[1]
    us = {
        f"{backend}, {name}": (model.fused_us(counts, 4, fusion), measured[name][backend])
        for backend, model in models.items()
        for name, (_, fusion) in PACKINGS.items()
    }
    report.table(
        ["ResNet50", "predicted (ms)", "measured (ms)"],
        ([case, predicted / 1e3, found / 1e3] for case, (predicted, found) in us.items()),
    )
    for case, (predicted, found) in us.items():
        report.hold(f"predicted ÷ measured, {case}", predicted / found, 0.75, 1.25)
