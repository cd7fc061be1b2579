"""Real data on disk: an .npz, or a folder of images per class."""

import math
import zipfile
from pathlib import Path

import numpy as np

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.errors import BadInput, first_line

Shape = tuple[int, ...]

_ARRAY_NAMES = (
    ("x_train", "y_train"),
    ("x", "y"),
    ("images", "labels"),
    ("images", "target"),
    ("data", "target"),
)
_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif")
_HELD_OUT_EVERY = 10


class Dataset:
    """Samples are numbered; `train` and `test` hold the numbers of each part."""

    shape: Shape | None = None

    def __init__(self, labels: Array, train_count: int, needs_test: bool) -> None:
        names, numbered = np.unique(labels, return_inverse=True)
        self.classes, self.labels = len(names), numbered.astype(np.int32)
        self.train, self.test = np.split(np.arange(len(labels)), [train_count])
        if needs_test and not self.test.size:
            order = np.random.default_rng(0).permutation(train_count)
            self.test, self.train = np.split(order, [-(-train_count // _HELD_OUT_EVERY)])
        if self.classes < 2 or not self.train.size:
            raise BadInput(
                "the data needs two classes or more, and samples to train on. Check --data-dir"
            )


def open_dataset(path: Path, needs_test: bool) -> Dataset:
    if path.is_dir():
        archives = list(path.glob("*.npz"))
        if len(archives) != 1 or _folders(path):
            return ImageFolder(path, needs_test)
        path = archives[0]
    return Arrays(path, needs_test)


class Arrays(Dataset):
    def __init__(self, path: Path, needs_test: bool) -> None:
        parts = _read_npz(path)
        for images, labels in parts:
            is_shaped = (
                2 <= images.ndim <= 4 and labels.ndim in (1, 2) and len(images) == len(labels)
            )
            if (
                not is_shaped
                or images.dtype.kind not in "biuf"
                or images.shape[1:] != parts[0][0].shape[1:]
            ):
                raise BadInput(
                    f"{path} has images of {images.dtype} {images.shape} and labels of "
                    f"{labels.shape}. Give N images of one shape, as numbers, and N labels"
                )
        images = np.concatenate([images for images, _ in parts])
        labels = np.concatenate([_class_of(labels) for _, labels in parts])
        super().__init__(labels, len(parts[0][0]), needs_test)
        self.scale = max(1.0, abs(float(images.max())), abs(float(images.min())))
        if not np.isfinite(float(images.max()) + float(images.min())):
            raise BadInput(f"{path} holds NaN or infinite pixels. Remove those samples")
        side = math.isqrt(images.shape[1])
        if images.ndim == 2 and side**2 == images.shape[1]:
            images = images.reshape(-1, side, side)
        self.shape = (*images.shape[1:], 1, 1)[:3]
        self.images = images.reshape(-1, *self.shape)

    def take_images(self) -> Array:
        """Hand the pixels to a framework that copies them, so that they are not held twice."""
        images, self.images = self.images, self.images[:0].copy()
        return images


def _class_of(labels: Array) -> Array:
    is_one_hot = labels.ndim == 2 and labels.shape[1] > 1
    return labels.argmax(axis=1) if is_one_hot else labels.reshape(-1)


def _read_npz(path: Path) -> list[tuple[Array, Array]]:
    """The training arrays, then the test arrays if there are any."""
    try:
        if not zipfile.is_zipfile(path):
            raise ValueError("it is not a zip archive")
        with np.load(path) as archive:
            names = {name.lower(): name for name in archive.files}
            pairs = [pair for pair in _ARRAY_NAMES if set(pair) <= names.keys()][:1]
            if pairs and {"x_test", "y_test"} <= names.keys():
                pairs.append(("x_test", "y_test"))
            parts = [(archive[names[x]], archive[names[y]]) for x, y in pairs]
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise BadInput(
            f"cannot read {path} as an .npz: {first_line(error)}. Save it with numpy.savez"
        ) from None
    if not parts:
        raise BadInput(
            f"{path} holds {', '.join(names.values()) or 'nothing'}. Name the arrays x_train and "
            "y_train (with x_test and y_test), x and y, or images and labels"
        )
    return parts


class ImageFolder(Dataset):
    def __init__(self, path: Path, needs_test: bool) -> None:
        parts = {folder.name.lower(): folder for folder in _folders(path)}
        test = next((parts[name] for name in ("test", "val", "validation") if name in parts), None)
        train_files = _class_files(parts.get("train", path))
        files = train_files + (_class_files(test) if test and "train" in parts else [])
        if not train_files:
            raise BadInput(
                f"{path} holds no images. Make a folder per class, with "
                f"{', '.join(_IMAGE_SUFFIXES)} files in it, or give an .npz"
            )
        super().__init__(np.array([name for name, _ in files]), len(train_files), needs_test)
        self.files = [file for _, file in files]


def _folders(path: Path) -> list[Path]:
    return sorted(
        child
        for child in path.iterdir()
        if child.is_dir() and not child.name.startswith((".", "__"))
    )


def _class_files(path: Path) -> list[tuple[str, Path]]:
    return [
        (folder.name, file)
        for folder in _folders(path)
        for file in sorted(folder.rglob("*"))
        if file.suffix.lower() in _IMAGE_SUFFIXES and not file.name.startswith(".")
    ]
