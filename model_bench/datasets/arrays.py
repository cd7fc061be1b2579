"""Images and labels as the arrays of an .npz."""

import math
import zipfile
from pathlib import Path

import numpy as np

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.errors import BadInput, first_line
from model_bench.datasets.base import (
    TEST,
    TRAIN,
    VALIDATION,
    Dataset,
    part_named_in,
    some,
    words_of,
)

# The first of each that an archive has is taken.
_IMAGE_WORDS = ("x", "images", "image", "imgs", "data", "inputs", "features")
_LABEL_WORDS = ("y", "labels", "label", "target", "targets")
_CHANNELS = (1, 2, 3, 4)
_HOW_TO_NAME = (
    "Name the arrays x_train and y_train (with x_test and y_test), x and y, or images and labels"
)


class Arrays(Dataset):
    def __init__(self, path: Path, needs_test: bool) -> None:
        notes: list[str] = []
        parts = _read_npz(path, notes)
        for images, labels in parts:
            is_shaped = (
                2 <= images.ndim <= 4 and labels.ndim in (1, 2) and 0 < len(labels) == len(images)
            )
            is_like_the_first = images.shape[1:] == parts[0][0].shape[1:]
            if not (
                is_shaped and is_like_the_first and images.size and images.dtype.kind in "biuf"
            ):
                raise BadInput(
                    f"{path} has images of {images.dtype} {images.shape} and labels of "
                    f"{labels.shape}. Give N images of one shape, as numbers, and N labels"
                )
        self.scale = _scale(path, [images for images, _ in parts])
        self.images = _channels_last(path, np.concatenate([images for images, _ in parts]), notes)
        self.shape = self.images.shape[1:]
        labels = np.concatenate([_class_of(path, labels) for _, labels in parts])
        sample = self.images[:: -(-len(labels) // 100)].tobytes()
        super().__init__(labels, len(parts[0][0]), needs_test, notes, sample)

    def take_images(self) -> Array:
        """Hand the pixels to a framework that copies them, so that they are not held twice."""
        images, self.images = self.images, self.images[:0].copy()
        return images


def _scale(path: Path, parts: list[Array]) -> float:
    extremes = [abs(float(end)) for images in parts for end in (images.min(), images.max())]
    if not np.isfinite(extremes).all():
        raise BadInput(f"{path} holds NaN or infinite pixels. Remove those samples")
    train, test = max(extremes[:2]), max(extremes[-2:])
    if max(train, test) > 20 * min(train, test):
        raise BadInput(
            f"{path} has training pixels up to {train:g}, and test pixels up to {test:g}. Scale "
            "both alike"
        )
    return max(1.0, train, test)


def _channels_last(path: Path, images: Array, notes: list[str]) -> Array:
    """As N x height x width x channels."""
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
    # Channels are few. Where both ends or neither could be, the image is taken to be square.
    if (first in _CHANNELS) != (last in _CHANNELS):
        is_first = first in _CHANNELS
    elif middle in (first, last):
        is_first = first != middle
    else:
        raise BadInput(
            f"{path} has images of {first}x{middle}x{last}, whose channels could be first or last. "
            "Make the images square, or give them 4 channels at most and longer sides"
        )
    if not is_first:
        return images
    notes.append(f"The images are read as channels first: {first} of {middle}x{last}")
    return np.ascontiguousarray(images.transpose(0, 2, 3, 1))


def _class_of(path: Path, labels: Array) -> Array:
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
        raise BadInput(
            f"{path} has labels that are not whole numbers. Give a class for each sample"
        )
    return labels.astype(np.int64)


def _read_npz(path: Path, notes: list[str]) -> list[tuple[Array, Array]]:
    """The training arrays, then the test arrays if there are any."""
    try:
        if not zipfile.is_zipfile(path):
            raise ValueError("it is not a zip archive")
        with np.load(path) as archive:
            pairs = _choose_arrays(path, archive.files)
            parts = [(archive[images], archive[labels]) for images, labels in pairs]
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
        notes.append(f"Not used: {some(unused)}")
    return parts


def _choose_arrays(path: Path, names: list[str]) -> list[tuple[str, str]]:
    def find(part: str | None, kinds: tuple[str, ...]) -> str | None:
        """A name is its kind, with its part before or after it, as x_train, train_x or trainX."""
        by_kind: dict[str, str] = {}
        for name in names:
            words = words_of(name)
            rest = [word for word in words if not part_named_in(word)]
            if part_named_in(" ".join(words)) == part and len(rest) == 1:
                by_kind.setdefault(rest[0], name)
        return next((by_kind[kind] for kind in kinds if kind in by_kind), None)

    def pair(*parts: str | None) -> list[tuple[str, str]]:
        for part in parts:
            images, labels = find(part, _IMAGE_WORDS), find(part, _LABEL_WORDS)
            if images and labels:
                return [(images, labels)]
        return []

    train = pair(TRAIN, None)
    if not train:
        raise BadInput(f"{path} holds {some(names) or 'nothing'}. {_HOW_TO_NAME}")
    return train + pair(TEST, VALIDATION)
