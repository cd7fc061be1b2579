"""The benchmark as a Python function."""

import operator
from collections.abc import Iterable, Sequence

import numpy as np

from allreduce_bench.backends.registry import (
    load_torch_first,
    needs_threads,
    parse_backends,
    require_backend,
    resolve_torch_alias,
)
from allreduce_bench.cases.case import SWEEP, Case
from allreduce_bench.cases.dtypes import choose_dtype, dtype_named
from allreduce_bench.errors import EXIT_JOB_FAILED, BadInput, Default
from allreduce_bench.measure.runner import Runner, started_backend
from allreduce_bench.rendezvous.process import at_rank_exit
from allreduce_bench.results.rows import CollectiveRow, new_run_id
from allreduce_bench.world import NO_LAUNCHER, World, detect_launcher, join

_CPU = Default("CPU")
_joined: list[World] = []


def all_reduce_benchmark(
    sizes: Iterable[int], dtype: object = "float32", method: str = _CPU
) -> list[CollectiveRow]:
    """Measure and check the all-reduce of a group of tensors. Call it on every rank of a job.

    `sizes` are the tensors' element counts. `dtype` is a name, or a numpy, TensorFlow or PyTorch
    dtype. `method` is a backend, or several with commas between; without MPI the default is the
    launcher's own. Every rank gets a row per backend. Raises ValueError for bad arguments or a
    backend that cannot run.
    """
    counts = _checked_counts(sizes)
    name = np.dtype(dtype).name if isinstance(dtype, type) else getattr(dtype, "name", dtype)
    case = Case(
        counts,
        dtype=dtype_named(choose_dtype(str(name).removeprefix("torch."))),
        workload=SWEEP if len(counts) == 1 else "tensors",
        tensors=len(counts),
    )
    backends = parse_backends(method)
    world = _join_once(backends)
    if method is _CPU and world.launcher.own_backend:
        backends = [world.launcher.own_backend]
    if len(set(world.allgather(repr((counts, case.dtype, backends))))) > 1:
        raise BadInput("the ranks gave different arguments. Give the same on every rank")
    backends = resolve_torch_alias(backends, world)
    load_torch_first(backends)
    for backend_name in backends:
        require_backend(backend_name, world)
    rows, run_id = [], world.broadcast(new_run_id())
    for backend_name in backends:
        with started_backend(backend_name, world) as backend:
            rows.append(Runner(backend_name, backend, world, run_id).measure(case).row)
    return rows


def _checked_counts(sizes: Iterable[int]) -> tuple[int, ...]:
    try:
        counts = tuple(map(operator.index, sizes))
    except TypeError:
        counts = ()
    if not counts or min(counts) < 1:
        raise BadInput("sizes must be a list of element counts, each 1 or more, such as [1024, 64]")
    return counts


def _join_once(backends: Sequence[str]) -> World:
    """Return the world. The first call joins it, at a thread level that suits later calls too."""
    if not _joined:
        level = "multiple" if needs_threads(backends) else "single"
        launcher = detect_launcher() or NO_LAUNCHER
        world = join(launcher, thread_level=level, prefers_threads=needs_threads(None))
        # Without the abort, the others would wait for ever for a rank that has raised.
        at_rank_exit(world.leave, on_exception=lambda: world.abort(EXIT_JOB_FAILED))
        _joined.append(world)
    return _joined[0]
