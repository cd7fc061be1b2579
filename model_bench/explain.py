"""Where a step's time goes: the step, the step without communication, and the all-reduce alone."""

import statistics
import time
from dataclasses import replace

from allreduce_bench.results.rows import TrainingRow
from allreduce_bench.units import format_bytes
from model_bench.figures import fill_figures
from model_bench.trial import Trial

_BARE_STEPS = 7
_GOOD_EFFICIENCY = 0.95


def explain(trial: Trial, row: TrainingRow) -> None:
    run, world = trial.run, trial.run.world
    run.say("Measuring the all-reduce alone, and training without it...")
    bare_ms = _bare_allreduce_ms(trial)
    ceiling = replace(row)
    world.progress.enter("the building", "the run without communication", slow=True)
    with trial.trainer.without_communication() as alone:
        fill_figures(ceiling, world.allgather(trial.time_trainer(alone, lambda line: None)))
    assert row.step_ms and ceiling.step_ms and row.img_sec and ceiling.img_sec
    row.compute_ms = ceiling.step_ms
    row.exposed_comm_ms = max(0.0, row.step_ms - ceiling.step_ms)
    row.efficiency = row.img_sec / ceiling.img_sec
    run.say(
        f"A step takes {row.step_ms:.1f} ms, against {row.compute_ms:.1f} ms with no "
        f"communication: {row.efficiency:.0%} efficiency, {row.exposed_comm_ms:.1f} ms exposed."
    )
    run.say(
        f"The all-reduce of {format_bytes(row.gradient_bytes or 0)} alone takes {bare_ms:.1f} ms."
    )
    run.say(advice(row, bare_ms))


def advice(row: TrainingRow, bare_ms: float) -> str:
    assert row.efficiency and row.step_ms and row.exposed_comm_ms is not None
    if (row.input_wait_ms or 0) > max(0.1 * row.step_ms, row.exposed_comm_ms):
        return "Input is the larger loss: give it more cores, a faster disk or smaller images."
    if row.efficiency >= _GOOD_EFFICIENCY:
        return "Communication costs little here: only faster compute would help."
    if bare_ms < row.exposed_comm_ms / 2:
        fix = (
            "start fewer ranks per host"
            if row.oversubscribed
            else "look for a slow or noisy rank, or raise --batch-size"
        )
        return (
            f"Most of the loss is not moving bytes but waiting, for other ranks or a core: {fix}."
        )
    fixes = ["a larger --batch-size"]
    if row.compression == "none":
        fixes.append("--fp16-allreduce")
    if row.device == "cpu" and row.backend != "cpu":
        fixes.append("--backend cpu")
    if (row.hosts or 1) > 1:
        fixes.append("a faster network")
    return f"Moving the gradients is the main loss: try {', or '.join(fixes)}."


def _bare_allreduce_ms(trial: Trial) -> float:
    world = trial.run.world
    world.progress.enter("the all-reduce alone", slow=True)
    exchange = trial.trainer.bare_exchange()
    seconds = []
    for _ in range(_BARE_STEPS):
        world.barrier()
        start = time.perf_counter()
        exchange()
        seconds.append(max(world.allgather(time.perf_counter() - start)))
    return 1e3 * statistics.median(seconds[2:])
