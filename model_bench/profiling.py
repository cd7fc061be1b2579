"""The framework's traces, and Python profiles."""

import cProfile
import io
import pstats
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from allreduce_bench.job import Run
from model_bench.timing import Countdown, run_interval
from model_bench.trial import Trial

_TRACED_STEPS = 3
_PROFILE_LINES = 25


def trace(trial: Trial, folder: Path) -> None:
    """Extra steps after the timed ones, so that tracing does not slow what is reported."""
    run, trainer = trial.run, trial.trainer
    run.world.progress.enter("tracing", slow=True)
    steps = trial.steps(trainer, _TRACED_STEPS)
    with trainer.tracing(folder / f"{trial.strategy}-rank{run.world.rank}"):
        run_interval(trainer, steps, _TRACED_STEPS, 1, Countdown(run, _TRACED_STEPS))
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
