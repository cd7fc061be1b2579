"""One small checked all-reduce, to learn whether a backend works in this job."""

from typing import NamedTuple

from allreduce_bench.analysis.gates import wrong_result
from allreduce_bench.backends.registry import why_missing
from allreduce_bench.cases.case import Case
from allreduce_bench.measure.availability import missing_backend
from allreduce_bench.measure.runner import Runner, running
from allreduce_bench.results.findings import Finding, Strictness
from allreduce_bench.world import SharedRefusal, World

_CASE = Case((1 << 16,))


class Probe(NamedTuple):
    outcome: str
    finding: Finding | None  # None for a backend that is not meant to run here


def probe(name: str, world: World, run_id: str) -> Probe:
    world.progress.enter("the trial", name, slow=True)
    try:
        if problem := why_missing(name, world):
            raise SharedRefusal(problem)
        with running(name, world) as backend:
            row = Runner(name, backend, world, run_id, steps=1, warmup_steps=0).measure(_CASE).row
    except SharedRefusal as refusal:
        return Probe(
            f"cannot run: {refusal}", missing_backend(name, str(refusal), world, Strictness.NORMAL)
        )
    if row.status == "ok" and backend.caveat:
        warning = Finding("backend", "warn", f"{name} works, but {backend.caveat}", subject=name)
        return Probe(f"works, but {backend.caveat}", warning)
    if row.status == "ok":
        outcome = f"works, on the {backend.device.upper()}"
        return Probe(outcome, Finding("backend", "pass", f"{name} {outcome}", subject=name))
    outcome = f"{row.status}: {row.note}"
    if row.status == "wrong":
        return Probe(outcome, wrong_result(row))
    unknown = Finding("backend", "unknown", f"{name} is {outcome}", subject=name, tolerated=True)
    return Probe(outcome, unknown)
