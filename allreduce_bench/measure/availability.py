"""What it means that a backend cannot run: nothing, something not measured, or a fault."""

from collections.abc import Sequence

from allreduce_bench.backends.registry import (
    TORCH,
    default_backends,
    record_of,
    require_backend,
    resolved,
    why_missing,
    why_ruled_out,
)
from allreduce_bench.host import gpus
from allreduce_bench.results.findings import Finding, Strictness
from allreduce_bench.world import World
from allreduce_bench.world.gpus import hosts_with_gpus

_NAME_OTHERS = "To measure without it, name the others in --backend"


def choose_backends(
    asked: Sequence[str] | None, world: World, thread_level_was_asked: bool, strictness: Strictness
) -> tuple[list[str], list[Finding]]:
    """Those to measure, and findings on those that should have been. Collective."""
    if asked:
        names = resolved(asked, world)
        for name in names:
            require_backend(name, world)
        fell_back = TORCH in asked and "torch-nccl" not in names
        problems = {"torch-nccl": why_missing("torch-nccl", world)} if fell_back else {}
    else:
        problems = default_backends(world)
        names = [name for name, problem in problems.items() if not problem]
    findings = [
        missing_backend(name, problem, world, strictness)
        or (None if thread_level_was_asked else _left_out_for_the_network(name, world))
        for name, problem in problems.items()
        if problem
    ]
    return names, [finding for finding in findings if finding]


def _left_out_for_the_network(name: str, world: World) -> Finding | None:
    record = record_of(name)
    lacks_threads = world.thread_level not in (None, "multiple")
    if not (record.needs_threads and lacks_threads) or record.why_not_installed():
        return None
    message = f"{name} was left out, as its thread level can move Open MPI from UCX to TCP"
    return Finding(
        "backend", "warn", message, remedy=f"Measure it apart, with --backend {name}", subject=name
    )


def missing_backend(
    name: str, problem: str, world: World, strictness: Strictness
) -> Finding | None:
    """None where there is no sign that the backend was meant to run here. Collective."""
    record = record_of(name)
    if world.first_problem(why_ruled_out(name, world)):
        return None
    is_installed = any(world.allgather(record.why_not_installed() is None))
    message = f"{name} was left out: {problem}"

    def unknown(optional: bool) -> Finding:
        tolerated = strictness.tolerates(optional=optional)
        return Finding(
            "backend", "unknown", message, remedy=_NAME_OTHERS, subject=name, tolerated=tolerated
        )

    if not record.count_gpus:
        return unknown(optional=False) if is_installed else None
    if all(world.allgather(gpus.are_hidden())):
        return None
    working, present = world.allgather(record.count_gpus()), hosts_with_gpus(world)
    most = max(working)
    lacking = [host for host, count in zip(world.hosts, working, strict=True) if count < most]
    if lacking:
        hosts = tuple(dict.fromkeys(lacking))
        message += f". Fewer GPUs work on {', '.join(hosts)} than elsewhere"
        return Finding(
            "backend", "fail", message, remedy=_NAME_OTHERS, subject=name, hosts=hosts, drains=True
        )
    if is_installed and not most and (present or not record.is_installed_anyway):
        return unknown(optional=False)
    # The GPUs may well be healthy: there are more ranks than GPUs, or nothing to try them with.
    if most or present:
        return unknown(optional=True)
    return None
