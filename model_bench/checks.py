"""Checks that updates arrive as they were sent, and that all weights are equal and finite."""

import math
from functools import partial
from hashlib import sha256

import numpy as np

from allreduce_bench.cases.case import Case
from allreduce_bench.cases.dtypes import Array
from allreduce_bench.measure.patterns import Pattern
from model_bench.trainer import Trainer


def find_wrong_sum(trainer: Trainer) -> str | None:
    """Send known values along the path of the updates, and describe the first wrong element.

    Equal weights alone prove little: an exchange that returns zeros keeps them equal too.
    """
    counts = trainer.configuration.parameter_counts
    starts = np.cumsum([0, *counts])
    # Values that fit int8 are exact in every dtype that gradients are sent in.
    pattern = Pattern(Case(tuple(counts), dtype=np.dtype("int8")), trainer.assignment.workers)

    def tile_over_parameters(period: Array) -> list[Array]:
        return [
            np.resize(np.roll(period, -start), count).astype(np.float32)
            for start, count in zip(starts, counts, strict=False)
        ]

    def known_values(round_: int, worker: int) -> list[Array]:
        return tile_over_parameters(pattern.input(worker, round_))

    problem = None
    for round_ in range(pattern.rounds):
        received = trainer.send_known_values(partial(known_values, round_))
        if received and not problem:
            total = np.sum([pattern.input(worker, round_) for worker in received.workers], axis=0)
            problem = _describe_mismatch(received.values, tile_over_parameters(total))
    return trainer.world.first_problem(problem)


def _describe_mismatch(found: list[Array], expected: list[Array]) -> str | None:
    for tensor, (got, wanted) in enumerate(zip(found, expected, strict=True)):
        if not np.array_equal(got, wanted):
            at = int(np.argmax(got != wanted))
            return f"element {at} of gradient {tensor} arrives as {got[at]:g}, not {wanted[at]:g}"
    return None


def weights_are_finite(trainer: Trainer) -> bool:
    """Return whether every worker's trainable weights are finite. Collective."""
    is_finite = all(np.isfinite(values).all() for copy in trainer.weights() for values in copy)
    return all(trainer.world.allgather(is_finite))


def find_unequal_weights(trainer: Trainer) -> str | None:
    """Name the first rank whose trainable weights differ from worker 0's in any bit, if any."""
    own = [[sha256(array.tobytes()).digest() for array in copy] for copy in trainer.weights()]
    world = trainer.world
    digests = world.allgather(own)
    for rank, copies in enumerate(digests):
        if any(digest != digests[0][0] for digest in copies):
            host = world.hosts[rank]
            return f"the weights of rank {rank} on {host} differ from the first worker's"
    return None


def replica_distance(trainer: Trainer) -> float | None:
    """Return the farthest worker's distance from the mean model, divided by that model's norm."""
    copies, world = trainer.weights(), trainer.world
    squared_distance = squared_length = 0.0
    for index, count in enumerate(trainer.configuration.parameter_counts):
        own = copies[0][index].astype(np.float64).reshape(-1) if copies else np.zeros(count)
        mean = world.reduce(own, "sum") / trainer.assignment.workers
        squared_distance += float(np.square(own - mean).sum()) if copies else 0
        squared_length += float(np.square(mean).sum())
    distance = math.sqrt(max(world.allgather(squared_distance)) / (squared_length or 1))
    return distance if math.isfinite(distance) else None
