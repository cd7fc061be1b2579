"""What it means that a backend cannot run: nothing, something not measured, or a fault."""

import os

from allreduce_bench.backends.nccl.gpu import count_gpus
from allreduce_bench.backends.registry import record_of, why_ruled_out
from allreduce_bench.host.limits import has_nvidia_gpu
from allreduce_bench.results.findings import Finding
from allreduce_bench.world import World

_NAME_OTHERS = "To measure without it, name the others in --backend"


def missing_backend(name: str, problem: str, world: World) -> Finding | None:
    """None where there is no sign that the backend was meant to run here. Collective."""
    record = record_of(name)
    if world.first_problem(why_ruled_out(name, world)):
        return None
    is_installed = any(world.allgather(record.why_not_installed() is None))
    message = f"{name} was left out: {problem}"
    unknown = Finding("backend", "unknown", message, _NAME_OTHERS, name)
    if not record.needs_gpu:
        return unknown if is_installed else None
    if all(world.allgather(os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"))):
        return None
    gpus = world.allgather(count_gpus())
    lacking = [host for host, count in zip(world.hosts, gpus, strict=True) if count < max(gpus)]
    if lacking:
        hosts = tuple(dict.fromkeys(lacking))
        message += f". Fewer GPUs work on {', '.join(hosts)} than elsewhere"
        return Finding("backend", "fail", message, _NAME_OTHERS, name, hosts, drains=True)
    if is_installed and not any(gpus):
        return unknown
    # The GPUs may well be healthy: there are more ranks than GPUs, or no CuPy to try them with.
    if any(gpus) or any(world.allgather(has_nvidia_gpu())):
        return Finding("backend", "unknown", message, _NAME_OTHERS, name, tolerated=True)
    return None
