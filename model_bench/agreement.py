"""Whether updates arrive as they were sent, and the workers' weights are equal and finite."""

import math
from hashlib import sha256

import numpy as np

from allreduce_bench.cases.case import Case
from allreduce_bench.cases.dtypes import Array
from allreduce_bench.measure.patterns import Pattern
from model_bench.trainer import Trainer


def wrong_sum(trainer: Trainer) -> str | None:
    """Equal weights prove little: an exchange that returns zeros keeps them equal too."""
    counts = trainer.configuration.parameter_counts
    starts = np.cumsum([0, *counts])
    # What int8 can hold is exact in every dtype that gradients travel in.
    pattern = Pattern(Case(tuple(counts), dtype=np.dtype("int8")), trainer.assignment.workers)

    def as_tensors(period: Array) -> list[Array]:
        return [
            np.resize(np.roll(period, -start), count).astype(np.float32)
            for start, count in zip(starts, counts, strict=False)
        ]

    problem = None
    for round_ in range(pattern.rounds):
        received = trainer.send(lambda worker, n=round_: as_tensors(pattern.input(worker, n)))  # type: ignore[misc]
        if received and not problem:
            total = np.sum([pattern.input(worker, round_) for worker in received.workers], axis=0)
            problem = _first_difference(received.values, as_tensors(total))
    return trainer.world.first_problem(problem)


def _first_difference(found: list[Array], wanted: list[Array]) -> str | None:
    for tensor, (values, right) in enumerate(zip(found, wanted, strict=True)):
        if not np.array_equal(values, right):
            at = int(np.argmax(values != right))
            return f"element {at} of gradient {tensor} arrives as {values[at]:g}, not {right[at]:g}"
    return None


def all_finite(trainer: Trainer) -> bool:
    """Whether every worker's trainable weights are."""
    is_finite = all(np.isfinite(values).all() for copy in trainer.weights() for values in copy)
    return all(trainer.world.allgather(is_finite))


def disagreement(trainer: Trainer) -> str | None:
    """Which worker's trainable weights differ from the first's, in any bit."""
    own = []
    for copy in trainer.weights():
        digest = sha256()
        for values in copy:
            digest.update(values.tobytes())
        own.append(digest.digest())
    world = trainer.world
    digests = world.allgather(own)
    for rank, copies in enumerate(digests):
        if any(digest != digests[0][0] for digest in copies):
            host = world.hosts[rank]
            return f"the weights of rank {rank} on {host} differ from the first worker's"
    return None


def replica_distance(trainer: Trainer) -> float | None:
    """The farthest worker's distance from the mean model, as a fraction of that model's length."""
    copies, world = trainer.weights(), trainer.world
    apart = length = 0.0
    for index, count in enumerate(trainer.configuration.parameter_counts):
        own = copies[0][index].astype(np.float64).reshape(-1) if copies else np.zeros(count)
        mean = world.reduce(own, "sum") / trainer.assignment.workers
        apart += float(np.square(own - mean).sum()) if copies else 0
        length += float(np.square(mean).sum())
    distance = math.sqrt(max(world.allgather(apart)) / (length or 1))
    return distance if math.isfinite(distance) else None
