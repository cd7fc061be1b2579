"""Batches for each worker's steps, from synthetic or real data."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.errors import BadInput
from model_bench.datasets import Shape
from model_bench.keras.framework import Tensor, tf
from model_bench.keras.images import Images
from model_bench.sampling import Assignment, deal
from model_bench.trainer import Step


class Batch(NamedTuple):
    """The loss is the sum of each sample's loss times its weight."""

    inputs: Any  # a tensor, or a list or dict of them; and so are the labels
    labels: Any
    weights: Tensor


def synthetic_steps(
    assignment: Assignment, samples: Callable[[range], tuple[Any, Any]], devices: Sequence[str]
) -> Iterator[Step]:
    """The same batch for ever."""
    size, batches = assignment.batch_size, []
    for worker, device in zip(assignment.own, devices, strict=False):
        weights = np.full(
            size, 1 / (size * (assignment.workers if assignment.summed else 1)), np.float32
        )
        batch = Batch(*samples(assignment.synthetic_samples(worker)), weights)
        with tf.device(device):
            batches.append(tf.nest.map_structure(tf.identity, batch))
    return itertools.repeat(Step(batches, size * len(assignment.own)))


def real_steps(
    data: Images, samples: Array, assignment: Assignment, shape: Shape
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


def _pipeline(data: Images, steps: list[tuple[Array, Array]], shape: Shape) -> Tensor:
    lengths = [own.size for own, _ in steps]
    with tf.device("CPU"):
        labels = data.labels[np.concatenate([own for own, _ in steps])]
        columns = (*map(np.concatenate, zip(*steps, strict=True)), labels)
        rows = tuple(tf.RaggedTensor.from_row_lengths(column, lengths) for column in columns)

        @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
        def load(samples: Tensor, weights: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
            return data.images(samples, shape), labels, weights

        return tf.data.Dataset.from_tensor_slices(rows).map(load, tf.data.AUTOTUNE).prefetch(2)
