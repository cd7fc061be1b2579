"""`plan` against real training steps, and its own time for a large model."""

import json
import shlex
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from allreduce_bench.results.reading import read_results
from benchmarks.harness import ROOT, Figures, bench, interleave, launch, printed, ratio, rows_of
from benchmarks.library import TORCHRUN
from benchmarks.network import across, cluster_of
from benchmarks.report import Report
from tests.support.layout_cases import LLAMA, LLAMA_70B, MIXTRAL, LayoutCase, saved_config

PROGRAM = ("-m", "benchmarks.programs.real_step")
TINY = json.loads((ROOT / "examples/tiny-llama/config.json").read_text())
TIMED_STEP = {"batch_size": 2, "sequence_length": 64}
# Each rank needs a core, or a real step's calls also wait for the ranks that have none.
TIMED = [LayoutCase(TINY, name, TIMED_STEP) for name in ("dp=2", "fsdp=2", "tp=2")]
WIDER = {"vocab_size": 4096, "hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 6}
LONG, SHORT = {"sequence_length": 256}, {"sequence_length": 16}
SIZED = {
    "Llama": [
        LayoutCase(LLAMA | WIDER, "dp=4", SHORT),
        LayoutCase(LLAMA | WIDER, "fsdp=4", LONG),
        LayoutCase(LLAMA | WIDER, "tp=2,fsdp=2", LONG | {"dtype": "bfloat16"}),
        LayoutCase(LLAMA | WIDER, "sp=2,pp=2", LONG),
        LayoutCase(LLAMA | WIDER, "fsdp=2,dp=2", LONG | {"recomputes": True}),
    ],
    "Mixtral": [LayoutCase(MIXTRAL | WIDER | {"num_hidden_layers": 3}, "ep=4", LONG)],
}


def plan_command(case: LayoutCase, folder: str, flags: str) -> list[object]:
    step = case.parsed()[1]
    return bench(
        f"plan --model {saved_config(Path(folder), case.config)} --layout {case.layout} {flags} "
        f"--batch-size {step.batch_size} --sequence-length {step.sequence_length} "
        f"--micro-batches {step.micro_batches} --dtype {step.dtype}"
        + " --activation-checkpointing"
        * step.recomputes
    )


def by_number(cases: list[LayoutCase]) -> str:
    return json.dumps({f"case{number}": case for number, case in enumerate(cases)})


def plan_time(report: Report, launches: int) -> None:
    def real() -> Figures:
        program = [*PROGRAM, "time", by_number(TIMED)]
        each = (printed([*shlex.split(start), *program]) for start in cluster.torchruns(1, 1))
        with ThreadPoolExecutor(2) as pool:
            first, *_ = pool.map(lambda host: host(), each)
        return {case.layout: us for case, us in zip(TIMED, first.values(), strict=True)}

    def planned(case: LayoutCase) -> Figures:
        command = across(cluster, 2, plan_command(case, folder, "--backend torch-gloo"))
        return {"us": float(rows_of(command)[0][-1]["time_us"])}

    with tempfile.TemporaryDirectory() as folder, cluster_of(2) as cluster, ExitStack() as stack:
        # A real port saves up no credit while its host computes. With the usual burst, a call of
        # `tp` in a real step would be faster than the wire allows.
        for host in cluster.hosts:
            stack.enter_context(cluster.slow_host(host, "200mbit", burst="16kb"))
        contestants = {case.layout: partial(planned, case) for case in TIMED}
        found = interleave({"real": real, **contestants}, launches)
    actual, ours = found.pop("real"), {layout: own["us"] for layout, own in found.items()}
    rows = ([f"`{layout}`", us / 1e3, actual[layout] / 1e3] for layout, us in ours.items())
    report.table(["Layout", "`plan`", "Real step"], rows)
    for layout, us in ours.items():
        report.hold(
            f"`plan`'s time ÷ a real step's, `{layout}`", ratio(us, actual[layout]), 0.8, 1.2
        )
    report.hold(
        "their order is the same", sorted(ours, key=ours.get) == sorted(ours, key=actual.get), 1
    )


def plan_memory(report: Report, launches: int) -> None:
    names = [f"{model}, `{case.layout}`" for model, cases in SIZED.items() for case in cases]
    cases, ours = [case for own in SIZED.values() for case in own], []
    actual = printed([*TORCHRUN[:-1], 4, *PROGRAM, "memory", by_number(cases)])().values()
    with tempfile.TemporaryDirectory() as folder:
        for case in cases:
            launch([*plan_command(case, folder, "--dry-run"), "--csv", f"{folder}/rows.csv"])
            ours.append(read_results([Path(folder, "rows.csv")]).rows[-1].memory_bytes)
    rows = [(name, a / 1e6, b / 1e6) for name, a, b in zip(names, ours, actual, strict=True)]
    report.table(["Layout", "`plan`", "Real step"], rows)
    ratios = [estimated / real for _, estimated, real in rows]
    report.hold("`plan`'s memory ÷ a real step's, lowest", min(ratios), 0.8, 1.2)
    report.hold("the same, highest", max(ratios), 0.8, 1.2)


def plan_size(report: Report, launches: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        command = f"plan --model {saved_config(Path(folder), LLAMA_70B)} --ranks 512 --dry-run"
        seconds = interleave({"all": lambda: {"s": launch(bench(command)).seconds}}, launches)
    what = "seconds to list every layout of a 70B model on 512 ranks, with the imports"
    report.hold(what, seconds["all"]["s"], most=20)
