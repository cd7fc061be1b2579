"""Batches of real data, loaded ahead of the steps that need them."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.errors import BadInput
from model_bench.datasets import Dataset, ImageFolder, NpzDataset, Shape
from model_bench.sampling import Assignment, worker_batches
from model_bench.torch.tasks import Batch
from model_bench.trainer import Step

_PREFETCH_BATCHES = 2


def real_steps(
    data: Dataset,
    samples: Array,
    assignment: Assignment,
    shape: Shape,
    to_device: Callable[[Batch], Batch],
) -> Iterator[Step]:
    """Return the steps of one pass over `samples`, in their order."""
    # The loss is this worker's mean, as torch averages the gradients where Keras sums them.
    scale = assignment.workers if assignment.sums_gradients else 1

    def load(own: Array, weights: Array) -> tuple[Batch, int]:
        labels = torch.from_numpy(data.labels[own]).long()
        batch = Batch(_load_images(data, own, shape), labels, torch.from_numpy(weights * scale))
        return batch, int(np.count_nonzero(weights))

    def prefetched(batches: list[tuple[Array, Array]]) -> Iterator[Step]:
        with ThreadPoolExecutor(_PREFETCH_BATCHES) as pool:
            loading: deque[Future[tuple[Batch, int]]] = deque()
            for index in range(len(batches)):
                ahead = batches[index + len(loading) : index + _PREFETCH_BATCHES + 1]
                loading += [pool.submit(load, *part) for part in ahead]
                batch, count = loading.popleft().result()
                yield Step([to_device(batch)], count)

    return prefetched(worker_batches(samples, assignment, assignment.own_workers[0]))


def _load_images(data: Dataset, samples: Array, shape: Shape) -> Tensor:
    """Return these samples in the model's input shape, channels first, scaled to at most 1."""
    if isinstance(data, ImageFolder):
        pixels = np.stack([_read_image(data.files[sample], shape) for sample in samples])
        return torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous() / 255
    assert isinstance(data, NpzDataset)
    batch = torch.from_numpy(data.images[samples].astype(np.float32) / np.float32(data.scale))
    if len(shape) != 3:
        return batch.reshape(-1, *shape)
    batch = batch.permute(0, 3, 1, 2)
    if batch.shape[2:] != shape[:2]:
        batch = functional.interpolate(batch, shape[:2], mode="bilinear")
    return batch.expand(-1, shape[2], -1, -1).contiguous()


def _read_image(file: Path, shape: Shape) -> Array:
    from PIL import Image  # Synthetic data needs no Pillow.

    try:
        with Image.open(file) as image:
            # Converting would clip 16-bit values, not scale them.
            is_16_bit = image.mode.startswith("I")
            in_8_bits = (
                Image.fromarray((np.asarray(image) >> 8).astype(np.uint8)) if is_16_bit else image
            )
            converted = in_8_bits.convert("RGBA").convert("RGB" if shape[2] == 3 else "L")
    except (OSError, ValueError, Image.DecompressionBombError):
        raise BadInput(f"cannot read the image {file}. Replace or remove it") from None
    resized = converted.resize((shape[1], shape[0]), Image.Resampling.BILINEAR)
    return np.asarray(resized).reshape(shape)
