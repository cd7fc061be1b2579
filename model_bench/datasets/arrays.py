"""Images and labels as the arrays of an .npz."""

import math
import zipfile
from pathlib import Path

import numpy as np

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.errors import BadInput, first_line
from model_bench.datasets import base
from model_bench.datasets.base import TEST, TRAIN, VALIDATION, Dataset, list_names, split_named_in

# Names of arrays, in order of preference.
_IMAGE_WORDS = ("x", "images", "image", "imgs", "data", "inputs", "features")
_LABEL_WORDS = ("y", "labels", "label", "target", "targets")
_CHANNEL_COUNTS = (1, 2, 3, 4)
_NAMING_REMEDY = (
    "Name the arrays x_train and y_train (with x_test and y_test), x and y, or images and labels"
)


class NpzDataset(Dataset):
    def __init__(self, path: Path, needs_test: bool) -> None:
        notes: list[str] = []
        splits = _read_npz(path, notes)
        for images, labels in splits:
            has_shape = 2 <= images.ndim <= 4 and images.shape[1:] == splits[0][0].shape[1:]
            is_paired = has_shape and labels.ndim in (1, 2) and 0 < len(labels) == len(images)
            if not (is_paired and images.size and images.dtype.kind in "biuf"):
                raise BadInput(
                    f"{path} has images of {images.dtype} {images.shape} and labels of "
                    f"{labels.shape}. Give N images of one shape, as numbers, and N labels"
                )
        pixels = [images for images, _ in splits]
        self.scale = _pixel_scale(path, pixels)
        self.images = _to_channels_last(path, np.concatenate(pixels), notes)
        self.shape = self.images.shape[1:]
        labels = np.concatenate([_class_labels(path, labels) for _, labels in splits])
        sample = self.images[:: -(-len(labels) // 100)].tobytes()
        super().__init__(labels, len(splits[0][0]), needs_test, notes, sample)

    def take_images(self) -> Array:
        """Return the images and drop them here, so that a framework's copy is the only one."""
        images, self.images = self.images, self.images[:0].copy()
        return images


def _pixel_scale(path: Path, splits: list[Array]) -> float:
    """Return the divisor that brings pixels to at most 1. Refuse splits scaled differently."""
    extremes = [abs(float(end)) for images in splits for end in (images.min(), images.max())]
    if not np.isfinite(extremes).all():
        raise BadInput(f"{path} holds NaN or infinite pixels. Remove those samples")
    train, test = max(extremes[:2]), max(extremes[-2:])
    if max(train, test) > 20 * min(train, test):
        raise BadInput(
            f"{path} has training pixels up to {train:g}, and test pixels up to {test:g}. Scale "
            "both alike"
        )
    return max(1.0, train, test)


def _to_channels_last(path: Path, images: Array, notes: list[str]) -> Array:
    """Return the images as N x height x width x channels."""
    side = math.isqrt(images.shape[1])
    if images.ndim == 2 and side**2 == images.shape[1]:
        notes.append(f"Each row of {side**2} values is read as an image of {side}x{side}")
        images = images.reshape(-1, side, side)
    elif images.ndim == 2:
        notes.append(
            f"Each row is read as {images.shape[1]} features. If it is an image, save it with its "
            "height, width and channels"
        )
    if images.ndim < 4:
        return images.reshape(len(images), *(*images.shape[1:], 1, 1)[:3])
    first, middle, last = images.shape[1:]
    # The channel axis is short. If both ends or neither are short, assume a square image.
    if (first in _CHANNEL_COUNTS) != (last in _CHANNEL_COUNTS):
        is_channels_first = first in _CHANNEL_COUNTS
    elif middle in (first, last):
        is_channels_first = first != middle
    else:
        raise BadInput(
            f"{path} has images of {first}x{middle}x{last}, whose channels could be first or last. "
            "Make the images square, or give them 4 channels at most and longer sides"
        )
    if not is_channels_first:
        return images
    notes.append(f"The images are read as channels first: {first} of {middle}x{last}")
    return np.ascontiguousarray(images.transpose(0, 2, 3, 1))


def _class_labels(path: Path, labels: Array) -> Array:
    """Return one class per sample, from class labels or from one-hot rows."""
    if labels.ndim == 2 and labels.shape[1] > 1:
        if labels.dtype.kind not in "biuf" or not np.allclose(labels.sum(axis=1), 1, atol=0.01):
            raise BadInput(
                f"{path} has rows of {labels.shape[1]} labels that are not one-hot. Give one class "
                "for each sample"
            )
        return np.asarray(labels.argmax(axis=1))
    labels = labels.reshape(-1)
    if labels.dtype.kind != "f":
        return labels
    if not (np.isfinite(labels) & (labels == np.round(labels))).all():
        raise BadInput(f"{path} has labels that are not whole numbers. Give each sample a class")
    return labels.astype(np.int64)


def _read_npz(path: Path, notes: list[str]) -> list[tuple[Array, Array]]:
    """Return (images, labels) of the training split, and then of the test split if there is one."""
    try:
        if not zipfile.is_zipfile(path):
            raise ValueError("it is not a zip archive")
        with np.load(path) as archive:
            pairs = _choose_arrays(path, archive.files)
            splits = [(archive[images], archive[labels]) for images, labels in pairs]
            unused = [name for name in archive.files if not any(name in pair for pair in pairs)]
    except BadInput:
        raise
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise BadInput(
            f"cannot read {path} as an .npz: {first_line(error)}. Save it with numpy.savez"
        ) from None
    if len(pairs) > 1:
        notes.append(f"The test samples are {pairs[1][0]}")
    if unused:
        notes.append(f"Not used: {list_names(unused)}")
    return splits


def _choose_arrays(path: Path, names: list[str]) -> list[tuple[str, str]]:
    """Return the names of the arrays that `_read_npz` reads."""

    def find_array(split: str | None, kinds: tuple[str, ...]) -> str | None:
        """Return the name that is one of `kinds` plus the split, such as x_train or trainX."""
        by_kind: dict[str, str] = {}
        for name in names:
            words = base.words_in(name)
            rest = [word for word in words if not split_named_in(word)]
            if split_named_in(" ".join(words)) == split and len(rest) == 1:
                by_kind.setdefault(rest[0], name)
        return next((by_kind[kind] for kind in kinds if kind in by_kind), None)

    def find_pair(*splits: str | None) -> list[tuple[str, str]]:
        """Return a list of the first split's (images, labels) that exist, or an empty list."""
        for split in splits:
            images, labels = find_array(split, _IMAGE_WORDS), find_array(split, _LABEL_WORDS)
            if images and labels:
                return [(images, labels)]
        return []

    train = find_pair(TRAIN, None)
    if not train:
        raise BadInput(f"{path} holds {list_names(names) or 'nothing'}. {_NAMING_REMEDY}")
    return train + find_pair(TEST, VALIDATION)
