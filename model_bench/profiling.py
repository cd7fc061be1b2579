"""TensorFlow traces and Python profiles."""

import cProfile
import io
import pstats
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from allreduce_bench.job.base import Run
from model_bench.keras.framework import tf
from model_bench.timing import Countdown, run_interval
from model_bench.trial import Trial

_TRACED_STEPS = 3
_PROFILE_LINES = 25


def trace(trial: Trial, folder: Path) -> None:
    """Extra steps after the timed ones, so that tracing does not slow what is reported."""
    run, strategy = trial.run, trial.strategy
    run.world.progress.enter("tracing", slow=True)
    steps = trial.steps(strategy, _TRACED_STEPS)
    with tf.profiler.experimental.Profile(str(folder / f"{trial.name}-rank{run.world.rank}")):
        run_interval(strategy, steps, _TRACED_STEPS, 1, Countdown(run, _TRACED_STEPS))
    run.say(f"Wrote a trace of {_TRACED_STEPS} steps per rank into {folder}")


@contextmanager
def python_profile(run: Run, enabled: bool) -> Iterator[None]:
    if not enabled or run.world.rank != 0:
        yield
        return
    with cProfile.Profile() as profile:
        yield
    text = io.StringIO()
    pstats.Stats(profile, stream=text).sort_stats("cumulative").print_stats(_PROFILE_LINES)
    for line in text.getvalue().strip().splitlines():
        run.say(line)
