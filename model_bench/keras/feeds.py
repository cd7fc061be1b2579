"""Batches for each worker's steps, from synthetic or real data."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.errors import BadInput
from model_bench.datasets import Dataset
from model_bench.keras.framework import Tensor, tf
from model_bench.keras.models import Shape


class Batch(NamedTuple):
    """The loss is the sum of each sample's loss times its weight."""

    images: Tensor
    labels: Tensor
    weights: Tensor


class Step(NamedTuple):
    batches: list[Batch]  # one for each of this process's workers
    samples: int


@dataclass(frozen=True)
class Assignment:
    """Which workers this process runs, and whether their gradients are summed with the rest."""

    own: Sequence[int]
    workers: int
    summed: bool
    batch_size: int


def synthetic_steps(
    assignment: Assignment, shape: Shape, classes: int, seed: int
) -> Iterator[Step]:
    """The same batch for ever. Samples are numbered across workers, as in one large batch."""
    size, batches = assignment.batch_size, []
    for worker in assignment.own:
        randoms = [np.random.default_rng([seed, worker * size + i]) for i in range(size)]
        images = np.stack([random.random(shape, np.float32) for random in randoms])
        labels = np.array([random.integers(classes) for random in randoms], np.int32)
        weights = np.full(
            size, 1 / (size * (assignment.workers if assignment.summed else 1)), np.float32
        )
        batches.append(Batch(*(tf.identity(part) for part in (images, labels, weights))))
    return itertools.repeat(Step(batches, size * len(assignment.own)))


def deal(samples: Array, assignment: Assignment, worker: int) -> list[tuple[Array, Array]]:
    """One worker's samples and their weights, for every step.

    All workers take the same number of steps. The last batch is split as evenly as it can be,
    and a worker left without a sample gets one of weight 0.
    """
    steps, stride = [], assignment.batch_size * assignment.workers
    for start in range(0, samples.size, stride):
        whole = samples[start : start + stride]
        own = whole[worker :: assignment.workers]
        weight = 1 / (whole.size if assignment.summed else own.size) if own.size else 0
        own = own if own.size else whole[:1]
        steps.append((own, np.full(own.size, weight, np.float32)))
    return steps


def real_steps(
    data: Dataset, samples: Array, assignment: Assignment, shape: Shape
) -> Iterator[Step]:
    """One pass over `samples`, in their order. The pipelines are built now, not when timed."""
    dealt = [deal(samples, assignment, worker) for worker in assignment.own]
    pipelines = [iter(_pipeline(data, steps, shape)) for steps in dealt]

    def next_step(*parts: tuple[Array, Array]) -> Step:
        try:
            batches = [Batch(*next(pipeline)) for pipeline in pipelines]
        except tf.errors.OpError:
            if file := data.blame(np.concatenate([own for own, _ in parts]), shape):
                raise BadInput(f"cannot read the image {file}. Replace or remove it") from None
            raise
        return Step(batches, sum(int(np.count_nonzero(weights)) for _, weights in parts))

    return itertools.starmap(next_step, zip(*dealt, strict=True))


def shuffled(data: Dataset, seed: int, pass_: int) -> Array:
    return np.random.default_rng([seed, pass_]).permutation(data.train)


def unbroken_passes(data: Dataset, count: int, seed: int, first_pass: int) -> Array:
    """`count` samples, pass after pass, so that every batch is full."""
    passes = range(first_pass, first_pass + count // data.train.size + 1)
    return np.concatenate([shuffled(data, seed, pass_) for pass_ in passes])[:count]


def _pipeline(data: Dataset, steps: list[tuple[Array, Array]], shape: Shape) -> Tensor:
    lengths = [own.size for own, _ in steps]
    with tf.device("CPU"):
        labels = data.labels[np.concatenate([own for own, _ in steps])]
        columns = (*map(np.concatenate, zip(*steps, strict=True)), labels)
        rows = tuple(tf.RaggedTensor.from_row_lengths(column, lengths) for column in columns)

        @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
        def load(samples: Tensor, weights: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
            return data.images(samples, shape), labels, weights

        return tf.data.Dataset.from_tensor_slices(rows).map(load, tf.data.AUTOTUNE).prefetch(2)
