"""Which samples each worker gets, and in what order."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from allreduce_bench.cases.dtypes import Array
from model_bench.datasets import Dataset


@dataclass(frozen=True)
class Assignment:
    """Which workers this process runs, and whether their gradients are summed with the rest."""

    own_workers: Sequence[int]
    workers: int
    sums_gradients: bool
    batch_size: int

    def synthetic_samples(self, worker: int) -> range:
        """Return a worker's sample numbers, which are its part of one large batch."""
        return range(worker * self.batch_size, (worker + 1) * self.batch_size)


def worker_batches(
    samples: Array, assignment: Assignment, worker: int
) -> list[tuple[Array, Array]]:
    """Return one worker's samples and their loss weights, for every step.

    All workers take the same number of steps. The last batch is split as evenly as it can be, and a
    worker left without a sample gets one of weight 0.
    """
    steps, global_batch = [], assignment.batch_size * assignment.workers
    for start in range(0, samples.size, global_batch):
        whole = samples[start : start + global_batch]
        own = whole[worker :: assignment.workers]
        weight = 1 / (whole.size if assignment.sums_gradients else own.size) if own.size else 0
        own = own if own.size else whole[:1]
        steps.append((own, np.full(own.size, weight, np.float32)))
    return steps


def shuffled_samples(data: Dataset, seed: int, pass_: int) -> Array:
    return np.random.default_rng([seed, pass_]).permutation(data.train)


def repeated_passes(data: Dataset, count: int, seed: int, first_pass: int) -> Array:
    """Return `count` samples from consecutive shuffled passes, so that every batch is full."""
    passes = range(first_pass, first_pass + count // data.train.size + 1)
    return np.concatenate([shuffled_samples(data, seed, pass_) for pass_ in passes])[:count]
