"""Real data on disk: an .npz, or a folder of images per class."""

import math
import zipfile
from abc import ABC, abstractmethod
from pathlib import Path

import numpy as np

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.errors import BadInput
from allreduce_bench.frameworks.loading import first_line
from model_bench.keras.framework import Tensor, tf
from model_bench.keras.models import Shape

_ARRAY_NAMES = (
    ("x_train", "y_train"),
    ("x", "y"),
    ("images", "labels"),
    ("images", "target"),
    ("data", "target"),
)
_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif")
_HELD_OUT_EVERY = 10


class Dataset(ABC):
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

    @abstractmethod
    def images(self, samples: Tensor, shape: Shape) -> Tensor:
        """These samples, scaled to at most 1, in the model's input shape."""

    def blame(self, samples: Array, shape: Shape) -> str | None:
        """The file that keeps these samples from loading."""
        return None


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
        self._scale = max(1.0, abs(float(images.max())), abs(float(images.min())))
        if not np.isfinite(float(images.max()) + float(images.min())):
            raise BadInput(f"{path} holds NaN or infinite pixels. Remove those samples")
        side = math.isqrt(images.shape[1])
        if images.ndim == 2 and side**2 == images.shape[1]:
            images = images.reshape(-1, side, side)
        self.shape = (*images.shape[1:], 1, 1)[:3]
        with tf.device("CPU"):
            # A variable, since a constant would be copied into every graph that reads it.
            self._images = tf.Variable(images.reshape(-1, *self.shape), trainable=False)

    def images(self, samples: Tensor, shape: Shape) -> Tensor:
        batch = tf.cast(tf.gather(self._images, samples), tf.float32) / self._scale
        assert self.shape
        if len(shape) != 3 and math.prod(shape) == math.prod(self.shape):
            return tf.reshape(batch, [-1, *shape])
        if len(shape) != 3 or self.shape[2] not in (1, shape[2]):
            raise BadInput(
                f"the model takes {shape}, and the images are {self.shape}. Choose another model"
            )
        if shape[:2] != self.shape[:2]:
            batch = tf.image.resize(batch, shape[:2])
        return tf.tile(batch, [1, 1, 1, shape[2] // self.shape[2]])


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
        self._files = train_files + (_class_files(test) if test and "train" in parts else [])
        if not train_files:
            raise BadInput(
                f"{path} holds no images. Make a folder per class, with "
                f"{', '.join(_IMAGE_SUFFIXES)} files in it, or give an .npz"
            )
        super().__init__(np.array([name for name, _ in self._files]), len(train_files), needs_test)
        self._paths = tf.constant([bytes(file) for _, file in self._files])

    def images(self, samples: Tensor, shape: Shape) -> Tensor:
        if len(shape) != 3 or shape[2] not in (1, 3):
            raise BadInput(
                f"the model takes {shape}, which is not an image. Choose another, or give an .npz"
            )

        def load(path: Tensor) -> Tensor:
            image = tf.io.decode_image(tf.io.read_file(path), 3, expand_animations=False)
            resized = tf.image.resize(image, shape[:2]) / 255
            return resized if shape[2] == 3 else tf.image.rgb_to_grayscale(resized)

        signature = tf.TensorSpec(shape, tf.float32)
        return tf.map_fn(load, tf.gather(self._paths, samples), fn_output_signature=signature)

    def blame(self, samples: Array, shape: Shape) -> str | None:
        for sample in samples:
            try:
                self.images([sample], shape)
            except tf.errors.OpError:
                return str(self._files[sample][1])
        return None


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
