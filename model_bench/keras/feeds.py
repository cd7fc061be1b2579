"""Batches for each worker's steps, from synthetic or real data."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.errors import BadInput
from model_bench.datasets import Dataset, ImageFolder, NpzDataset, Shape
from model_bench.keras.runtime import Tensor, tf
from model_bench.sampling import Assignment, worker_batches
from model_bench.trainer import Step


class Batch(NamedTuple):
    """One worker's samples. The loss is the sum of each sample's loss times its weight."""

    inputs: Tensor  # or a list or dict of tensors, as the labels may be too
    labels: Tensor
    weights: Tensor


class ImageLoader(ABC):
    def __init__(self, data: Dataset) -> None:
        self.labels = data.labels

    @abstractmethod
    def load(self, samples: Tensor, shape: Shape) -> Tensor:
        """Return these samples in the model's input shape, scaled to at most 1."""

    def find_unreadable(self, samples: Array, shape: Shape) -> str | None:
        """Return the first of these samples' files that cannot be decoded, if any."""
        return None


def image_loader(data: Dataset) -> ImageLoader:
    if isinstance(data, NpzDataset):
        return _ArrayLoader(data)
    assert isinstance(data, ImageFolder)
    return _FileLoader(data)


class _ArrayLoader(ImageLoader):
    def __init__(self, data: NpzDataset) -> None:
        super().__init__(data)
        self._shape, self._scale = data.images.shape[1:], data.scale
        with tf.device("CPU"):
            # A variable, since a constant would be copied into every graph that reads it.
            self._images = tf.Variable(data.take_images(), trainable=False)

    def load(self, samples: Tensor, shape: Shape) -> Tensor:
        batch = tf.cast(tf.gather(self._images, samples), tf.float32) / self._scale
        if len(shape) != 3:
            return tf.reshape(batch, [-1, *shape])
        if shape[:2] != self._shape[:2]:
            batch = tf.image.resize(batch, shape[:2])
        return tf.tile(batch, [1, 1, 1, shape[2] // self._shape[2]])


class _FileLoader(ImageLoader):
    def __init__(self, data: ImageFolder) -> None:
        super().__init__(data)
        self._files = data.files
        self._paths = tf.constant([bytes(file) for file in data.files])

    def load(self, samples: Tensor, shape: Shape) -> Tensor:
        def decode(path: Tensor) -> Tensor:
            image = tf.io.decode_image(tf.io.read_file(path), 3, expand_animations=False)
            resized = tf.image.resize(image, shape[:2]) / 255
            return resized if shape[2] == 3 else tf.image.rgb_to_grayscale(resized)

        signature = tf.TensorSpec(shape, tf.float32)
        return tf.map_fn(decode, tf.gather(self._paths, samples), fn_output_signature=signature)

    def find_unreadable(self, samples: Array, shape: Shape) -> str | None:
        for sample in samples:
            try:
                self.load([sample], shape)
            except tf.errors.OpError:
                return str(self._files[sample])
        return None


def synthetic_steps(
    assignment: Assignment,
    samples: Callable[[range], tuple[Tensor, Tensor]],
    devices: Sequence[str],
) -> Iterator[Step]:
    """Return an endless repetition of one step, with each worker's batch on its device."""
    size, batches = assignment.batch_size, []
    averaged_over = size * (assignment.workers if assignment.sums_gradients else 1)
    weights = np.full(size, 1 / averaged_over, np.float32)
    for worker, device in zip(assignment.own_workers, devices, strict=False):
        batch = Batch(*samples(assignment.synthetic_samples(worker)), weights)
        with tf.device(device):
            batches.append(tf.nest.map_structure(tf.identity, batch))
    return itertools.repeat(Step(batches, size * len(assignment.own_workers)))


def real_steps(
    loader: ImageLoader, samples: Array, assignment: Assignment, shape: Shape
) -> Iterator[Step]:
    """Return one pass over `samples` in order. The pipelines are built now, before any timing."""
    per_worker = [worker_batches(samples, assignment, worker) for worker in assignment.own_workers]
    pipelines = [iter(_input_pipeline(loader, steps, shape)) for steps in per_worker]

    def next_step(*parts: tuple[Array, Array]) -> Step:
        try:
            batches = [Batch(*next(pipeline)) for pipeline in pipelines]
        except tf.errors.OpError:
            if file := loader.find_unreadable(np.concatenate([own for own, _ in parts]), shape):
                raise BadInput(f"cannot read the image {file}. Replace or remove it") from None
            raise
        return Step(batches, sum(int(np.count_nonzero(weights)) for _, weights in parts))

    return itertools.starmap(next_step, zip(*per_worker, strict=True))


def _input_pipeline(loader: ImageLoader, steps: list[tuple[Array, Array]], shape: Shape) -> Tensor:
    lengths = [own.size for own, _ in steps]
    with tf.device("CPU"):
        labels = loader.labels[np.concatenate([own for own, _ in steps])]
        columns = (*map(np.concatenate, zip(*steps, strict=True)), labels)
        rows = tuple(tf.RaggedTensor.from_row_lengths(column, lengths) for column in columns)

        @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
        def load(samples: Tensor, weights: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
            return loader.load(samples, shape), labels, weights

        return tf.data.Dataset.from_tensor_slices(rows).map(load, tf.data.AUTOTUNE).prefetch(2)
