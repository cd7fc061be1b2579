"""The parts of the check. Each runs on every rank, and returns whether it passed and its lines."""

import ctypes
import json
import os
import statistics
import time
from collections import Counter
from collections.abc import Callable
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple
from unittest.mock import patch

from allreduce_bench.accept.checks import AcceptanceChecks
from allreduce_bench.accept.command import Accept
from allreduce_bench.backends.base import InsufficientMemory
from allreduce_bench.backends.nccl.backend import NcclOperation
from allreduce_bench.backends.nccl.common import GpuBackend
from allreduce_bench.backends.nccl.communicator import NcclCommunicator
from allreduce_bench.backends.registry import load_torch_first, why_unavailable
from allreduce_bench.cases.case import Case
from allreduce_bench.cases.dtypes import DTYPES, FP8
from allreduce_bench.commands.benchmark import Measure
from allreduce_bench.devices.driver import function_address
from allreduce_bench.frameworks.loading import count_torch_gpus
from allreduce_bench.job import Run
from allreduce_bench.measure.runner import Runner, started_backend
from allreduce_bench.units import MIB, format_bytes
from tests.programs.contract import outcomes_of
from tests.support.threads import KeptConsole, parsed, run_in

CLOCK_TOLERANCE, SWEEP_SECONDS = 0.02, 30
TRAINED = ("--strategy allreduce", "--fp16-allreduce", "--strategy fsdp --precision bf16")


class NotRun(Exception):
    """Raised on every rank by a part that cannot run here."""


def require_torch():
    if not count_torch_gpus():
        raise NotRun("it needs a PyTorch that sees a GPU")


@contextmanager
def started(name, world):
    if name == "torch-nccl":
        require_torch()
    load_torch_first(["torch-nccl"])
    assert not (problem := why_unavailable(name, world)), problem
    with started_backend(name, world) as backend:
        yield backend


def contract(world, save, name="nccl", **settings):
    """Compare every collective, op and placement with numpy, and time a few checked cases."""
    narrow = () if find_spec("ml_dtypes") else ("bfloat16", *FP8)
    dtypes = ["float32"] if settings else [dtype for dtype in DTYPES if dtype not in narrow]
    small = Case((1 << 12,), **settings)
    timed = [small, replace(small, timing="pipelined", in_place=True, rotation_bytes=MIB)]
    declined = None
    with started(name, world) as backend:
        try:
            if declined := backend.unsupported(small, world):
                raise InsufficientMemory(declined)
            found = outcomes_of(backend, world, dtypes, **settings)
            rows = [Runner(name, backend, world, "check").measure(case).row for case in timed]
        except InsufficientMemory as error:
            declined = str(error)
    if declined:
        raise NotRun(declined)
    save(found)
    kinds = Counter(outcome.partition(":")[0] for outcome in found.values())
    lines = [
        ", ".join(" ".join(fact) for fact in (world.libraries[name] | backend.connection).items()),
        ", ".join(f"{kinds[kind]} {kind}" for kind in ("ok", "wrong", "unsupported")),
        *[f"WRONG: {case}" for case, outcome in found.items() if outcome == "wrong"][:10],
        *(f"{row.timing}: {row.status}: {row.note}" for row in rows if row.status != "ok"),
    ]
    if narrow and not settings:
        lines.append(f"without {', '.join(narrow)}, which need ml_dtypes")
    return not kinds["wrong"] and all(row.status == "ok" for row in rows), lines


def dropped_call(world, save):
    """Leave out the calls of the fifth timed step on every rank. The row must be `wrong`."""
    real_time, statuses = NcclCommunicator.time, {}
    with started("nccl", world) as backend:
        for launches in (0, 1):
            for dropped in (None, 5):
                steps = iter(range(1, 100))

                def time_unless_dropped(communicator, plan, steps=steps, dropped=dropped):
                    is_dropped = next(steps) == dropped
                    return real_time(communicator, communicator.barrier if is_dropped else plan)

                with patch.object(NcclCommunicator, "time", time_unless_dropped):
                    runner = Runner("nccl", backend, world, "check", steps=9, warmup_steps=0)
                    row = runner.measure(Case((1 << 18,), graph_launches=launches)).row
                what = f"{'one' if dropped else 'no'} call dropped{', in a graph' * launches}"
                statuses[what] = row.status
    lines = [f"{what}: {status}" for what, status in statuses.items()]
    return [*statuses.values()] == ["ok", "wrong"] * 2, lines


def clock(world, save):
    """Compare our time for a pipelined step with that between two CUDA events around its calls."""
    add_calls, ratios = NcclOperation._add_calls, {}
    with started("nccl", world) as backend:
        driver, stream = backend.gpu.driver, backend.communicator.stream.handle
        is_cuda = driver.vendor.runtime == "CUDA"
        event, create = ("cuEvent", "Create") if is_cuda else ("hipEvent", "CreateWithFlags")
        start, end = (driver.create(event + create, 0) for _ in range(2))
        record, milliseconds = function_address(driver.library, f"{event}Record"), ctypes.c_float()

        def between_events(operation, plan, blocks):
            plan.c(record, start, stream)
            add_calls(operation, plan, blocks)
            plan.c(record, end, stream)

        def ratio(operation):
            ours = operation.time(1)[0] * operation.calls_per_step
            driver.call(f"{event}ElapsedTime", ctypes.byref(milliseconds), start, end)
            return ours / (milliseconds.value / 1e3)

        for size in (MIB, 8 * MIB):
            with patch.object(NcclOperation, "_add_calls", between_events):
                operation = backend.prepare(Case((size // 4,), timing="pipelined"), world)
                own = statistics.median(ratio(operation) for _ in range(7))
                operation.close()
            ratios[size] = max(world.allgather(own), key=lambda found: abs(found - 1))
    lines = [
        f"{format_bytes(size)}: {found:.4f} of the events' time" for size, found in ratios.items()
    ]
    return all(abs(found - 1) <= CLOCK_TOLERANCE for found in ratios.values()), lines


def overlap(world, save):
    """Compute on the GPU beside each backend's calls. Every row must be right, and have figures."""
    require_torch()
    flags = "--backend nccl,torch-nccl --sizes 16M --steps 3 --compute cache,memory"
    end = world.broadcast(run_in(world, Measure, flags))
    save(asdict(end))
    has_figures = [row["status"] == "ok" and bool(row["compute_slowdown"]) for row in end.rows]
    return has_figures == [True] * 4, (end.out + end.err).splitlines()[-6:]


def sweep(world, save):
    began = time.monotonic()
    end = world.broadcast(run_in(world, Measure, "--backend nccl --sizes 8:8G"))
    seconds = world.broadcast(time.monotonic() - began)
    save(asdict(end))
    statuses = set(end.column("status"))
    if statuses == {"ok", "skipped"}:
        raise NotRun(f"the largest sizes do not fit: {end.rows[-1]['note']}")
    lines = [f"{len(end.rows)} sizes in {seconds:.1f} s, against {SWEEP_SECONDS} s"]
    lines += (end.out + end.err).splitlines()[-2:]
    return statuses == {"ok"} and seconds <= SWEEP_SECONDS, lines


def training(world, save):
    require_torch()
    from model_bench.command import Train

    flags = "--framework torch --model TinyGPT --explain --num-iters 2"
    ends = world.broadcast({way: run_in(world, Train, f"{flags} {way}") for way in TRAINED})
    save({way: asdict(end) for way, end in ends.items()})
    found = {
        way: [f"{row['status']} on {row['device']} over {row['backend']}" for row in end.rows]
        for way, end in ends.items()
    }
    lines = [f"{way}: {', '.join(found[way]) or ends[way].err.strip()}" for way in TRAINED]
    return all(rows == ["ok on gpu over torch-nccl"] for rows in found.values()), lines


def accept(world, save):
    """Run accept's checks of one host, with a short burn-in."""
    is_shared, run = "NCCL_HOSTID" in os.environ, Run("check", world, KeptConsole(), None)
    # Gigabytes through sockets would take minutes.
    smaller = patch.object(GpuBackend, "max_gpu_bytes", lambda backend, world: 128 * MIB)
    with smaller if is_shared else nullcontext():
        links = Accept(parsed(Accept, "--out unused"))._links
        AcceptanceChecks(run, links, "nccl").run_all(burn_in_seconds=5, is_quick=False)
    save({"output": run.console.out, "findings": [*map(asdict, run.findings)]})
    findings = world.broadcast(run.findings)
    if unmeasured := [str(found) for found in findings if found.kind == "NOT MEASURED"]:
        raise NotRun(unmeasured[0])
    # Ranks that share a GPU use sockets on purpose, and their rate may be anything.
    excused = [found for found in findings if found.check == "transport" or found.kind == "SINKING"]
    faults = [found for found in findings if found.status == "fail"]
    is_sound = all(is_shared and found in excused for found in faults)
    made = {found.check for found in findings if found.status != "unknown"}
    lines = [f"{found.status}: {found}" for found in findings]
    return is_sound and {"result", "burn-in"} <= made, lines


class Part(NamedTuple):
    run: Callable
    ranks: Callable = lambda gpus: 2  # given the number of GPUs


PARTS = {
    "nccl": Part(contract),
    "nccl --graph": Part(partial(contract, graph_launches=1)),
    "nccl --register local": Part(partial(contract, register="local")),
    "nccl --graph --register local": Part(partial(contract, graph_launches=1, register="local")),
    # NCCL declines this between ranks that it takes to be on different hosts.
    "nccl --register symmetric": Part(partial(contract, register="symmetric"), partial(min, 2)),
    "a dropped call": Part(dropped_call),
    "torch-nccl": Part(partial(contract, name="torch-nccl")),
    "nccl --overlap": Part(partial(contract, compute="cache")),
    "overlap's figures": Part(overlap),
    "training": Part(training),
    "our clock against CUDA events": Part(clock, lambda gpus: max(2, gpus)),
    "accept on one host": Part(accept, lambda gpus: max(2, gpus)),
    "a checked sweep from 8 B to 8 GiB": Part(sweep, lambda gpus: gpus),
}


def run_part(name, world, folder):
    def save(seen):
        if world.rank == 0:
            path = folder / f"{'-'.join(name.replace('--', '').split())}.json"
            path.write_text(json.dumps(seen, indent=1))

    try:
        has_passed, lines = PARTS[name].run(world, save)
    except NotRun as reason:
        return "NOT RUN", [str(reason)]
    return "PASS" if has_passed else "FAIL", lines
