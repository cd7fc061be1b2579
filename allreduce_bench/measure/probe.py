"""One small checked all-reduce, to learn whether a backend works in this job."""

from typing import NamedTuple

from allreduce_bench.backends.registry import why_missing
from allreduce_bench.cases.case import Case
from allreduce_bench.measure.runner import Runner, running
from allreduce_bench.results.rows import CollectiveRow
from allreduce_bench.world import SharedRefusal, World

_CASE = Case((1 << 16,))


class Probe(NamedTuple):
    """Either a row, or why there is none."""

    row: CollectiveRow | None
    problem: str | None = None


def probe(name: str, world: World, run_id: str) -> Probe:
    world.progress.enter("the trial", name, slow=True)
    try:
        if problem := why_missing(name, world):
            return Probe(None, problem)
        with running(name, world) as backend:
            runner = Runner(name, backend, world, run_id, steps=1, warmup_steps=0)
            return Probe(runner.measure(_CASE).row)
    except SharedRefusal as refusal:
        return Probe(None, str(refusal))
