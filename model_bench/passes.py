"""Whole passes over real data, each with its loss and test accuracy."""

from dataclasses import replace

from allreduce_bench.results.findings import Finding
from model_bench.sampling import shuffled_samples
from model_bench.timing import run_interval
from model_bench.trial import Trial


def train_passes(trial: Trial) -> None:
    """Train the passes that remain, and publish a row and save a checkpoint after each."""
    settings, trainer, data, run = trial.settings, trial.trainer, trial.data, trial.run
    assert data and settings.num_passes
    passes = range(trial.position.passes + 1, settings.num_passes + 1)
    if not passes:
        run.say(f"The checkpoint ends after pass {trial.position.passes}. Raise --num-passes")
        message = "nothing was trained, as the checkpoint already has every pass"
        run.report(Finding("result", "unknown", message, tolerated=True))
        return
    global_batch = settings.batch_size * trainer.assignment.workers
    steps_per_pass = -(-data.train.size // global_batch)
    # The warm-up is undone, so that a pass trains on each sample exactly once.
    trainer.gather_state()
    initial_state = trainer.snapshot()
    run.say("Running warmup...")
    countdown = trial.warm_up(trainer, steps_per_pass * len(passes) + 1)
    if settings.num_warmup_batches and (remainder := data.train.size % global_batch):
        run.world.progress.enter("warm-up", slow=True)  # the last batch's shape compiles too
        run_interval(trainer, trainer.real_steps(data.train[:remainder]), 1, 1, countdown)
    trainer.restore(initial_state)
    trainer.broadcast_state()
    run.say("Running benchmark...")
    per_iteration = settings.num_batches_per_iter
    iterations = -(-steps_per_pass // per_iteration)
    for pass_ in passes:
        compiles = pass_ == passes[0] and not settings.num_warmup_batches
        run.world.progress.enter(f"pass {pass_}", slow=compiles)
        steps = trainer.real_steps(shuffled_samples(data, trial.seed, pass_))
        interval = run_interval(trainer, steps, per_iteration, iterations, countdown)
        row = replace(trial.make_row(interval, f"pass {pass_}"), pass_=pass_)
        if row.status == "ok" and trial.is_finite:
            row.accuracy = _test_accuracy(trial)
            loss = "not finite" if row.loss is None else f"{row.loss:.4f}"
            run.say(f"Pass {pass_}: loss {loss}, test accuracy {row.accuracy:.1%}")
        trial.publish(row)
        if row.status != "ok":
            return
        trial.position = replace(trial.position, passes=pass_)
        trial.save_checkpoint()
        if not trial.is_finite:
            return


def _test_accuracy(trial: Trial) -> float:
    """Return the test accuracy. Each worker tests its own replica on its share of the samples."""
    trainer, data = trial.trainer, trial.data
    assert data
    trainer.world.progress.enter("testing", slow=True)
    correct = 0
    for step in trainer.real_steps(data.test):
        correct += trainer.count_correct(step)
        trainer.world.progress.heartbeat()
    trainer.world.sleeping_barrier()
    return sum(trainer.world.allgather(correct)) / data.test.size
