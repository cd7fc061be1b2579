"""Finding out which backends work in this job, and whether the lack of one is a fault."""

from collections.abc import Sequence
from functools import partial

from allreduce_bench.analysis.row_findings import wrong_result_finding
from allreduce_bench.backends import registry
from allreduce_bench.cases.case import Case
from allreduce_bench.devices.driver import describe_lost_gpus
from allreduce_bench.devices.vendors import gpus_are_hidden
from allreduce_bench.measure.runner import Runner, started_backend
from allreduce_bench.results.findings import Finding, Strictness
from allreduce_bench.world import SharedRefusal, World
from allreduce_bench.world.gpus import hosts_with_gpus

_REMEDY = "To measure without it, name the others in --backend"
_TRIAL_CASE = Case((1 << 16,))


def choose_backends(
    asked: Sequence[str] | None, world: World, thread_level_was_asked: bool, strictness: Strictness
) -> tuple[list[str], list[Finding]]:
    """Return the backends to measure, and findings about those left out. Collective."""
    if asked:
        names = registry.resolve_torch_alias(asked, world)
        registry.load_torch_first(names)
        for name in names:
            registry.require_backend(name, world)
        skipped = {"torch-nccl"} - set(names) if registry.TORCH in asked else set()
        problems = {name: registry.why_unavailable(name, world) for name in skipped}
    else:
        problems = registry.default_backends(world)
        names = [name for name, problem in problems.items() if not problem]
    findings = [
        _missing_backend_finding(name, problem, world, strictness)
        or (None if thread_level_was_asked else _thread_level_warning(name, world))
        for name, problem in problems.items()
        if problem
    ]
    return names, [finding for finding in findings if finding]


def _thread_level_warning(name: str, world: World) -> Finding | None:
    """Return a warning if the backend was left out because of MPI's thread level."""
    record = registry.backend_record(name)
    lacks_threads = world.thread_level not in (None, "multiple")
    if not (record.needs_threads and lacks_threads) or record.why_not_installed():
        return None
    message = f"{name} was left out, as its thread level can move Open MPI from UCX to TCP"
    remedy = f"Measure it separately, with --backend {name}"
    return Finding("backend", "warn", message, remedy=remedy, subject=name)


def _missing_backend_finding(
    name: str, problem: str, world: World, strictness: Strictness
) -> Finding | None:
    """Judge a backend that cannot run. Return None if it was not meant to run here. Collective."""
    record = registry.backend_record(name)
    if world.first_problem(registry.why_ruled_out(name, world)):
        return None
    is_installed = any(world.allgather(record.why_not_installed() is None))
    message = f"{name} was left out: {problem}"
    finding = partial(Finding, "backend", remedy=_REMEDY, subject=name)
    broken, untested = (
        finding("unknown", message, tolerated=strictness.tolerates(optional=is_optional))
        for is_optional in (False, True)
    )
    if not record.count_gpus:
        return broken if is_installed else None
    if all(world.allgather(gpus_are_hidden())):
        return None
    working, present = world.allgather(record.count_gpus()), hosts_with_gpus(world)
    max_gpus = max(working)
    lacking = [host for host, count in zip(world.hosts, working, strict=True) if count < max_gpus]
    if lacking:
        hosts = tuple(dict.fromkeys(lacking))
        message += f". Fewer GPUs work on {', '.join(hosts)} than elsewhere"
        return finding("fail", message, hosts=hosts, drains=True)
    if any(world.allgather(describe_lost_gpus())):
        return finding("fail", message, remedy=None)
    is_expected = any(world.allgather(record.is_expected_to_work()))
    if is_installed and not max_gpus and (present or is_expected):
        return broken
    # The GPUs may well be healthy: there are more ranks than GPUs, or nothing to try them with.
    return untested if max_gpus or present else None


def try_backend(name: str, world: World, run_id: str) -> tuple[str, Finding | None]:
    """Run one small checked all-reduce, and return the outcome as text and as a finding.

    The finding is None for a backend that is not meant to run here. Collective.
    """
    world.progress.enter("the trial", name, slow=True)
    try:
        if problem := registry.why_unavailable(name, world):
            raise SharedRefusal(problem)
        with started_backend(name, world) as backend:
            runner = Runner(name, backend, world, run_id, steps=1, warmup_steps=0)
            row = runner.measure(_TRIAL_CASE).row
    except SharedRefusal as refusal:
        finding = _missing_backend_finding(name, str(refusal), world, Strictness.NORMAL)
        return f"cannot run: {refusal}", finding
    if row.status == "ok" and backend.caveat:
        outcome = f"works, but {backend.caveat}"
        return outcome, Finding("backend", "warn", f"{name} {outcome}", subject=name)
    if row.status == "ok":
        outcome = f"works, on the {backend.device.upper()}"
        return outcome, Finding("backend", "pass", f"{name} {outcome}", subject=name)
    outcome = f"{row.status}: {row.note}"
    if row.status == "wrong":
        return outcome, wrong_result_finding(row)
    message = f"{name} is {outcome}"
    return outcome, Finding("backend", "unknown", message, subject=name, tolerated=True)
