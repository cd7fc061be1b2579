"""What every kind of dataset has: numbered samples, their classes, and a test split."""

import re
from collections.abc import Iterator, Sequence
from hashlib import sha256
from math import prod

import numpy as np

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.errors import BadInput
from allreduce_bench.text import one_line

Shape = tuple[int, ...]

TRAIN, TEST, VALIDATION = "train", "test", "validation"
_SPLIT_NAMES = {
    **dict.fromkeys(("train", "training", "trainset", "trn"), TRAIN),
    **dict.fromkeys(("test", "testing", "testset", "tst"), TEST),
    **dict.fromkeys(("val", "valid", "validation", "valset", "dev", "eval"), VALIDATION),
}
_HELD_OUT_EVERY = 10
_MAX_NAMES_SHOWN = 20


def words_in(name: str) -> list[str]:
    """Return the lower-case words of a name such as x_train, trainX, Xtrain or TRAIN."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=\b[XY])(?=[A-Za-z])", " ", name)
    return re.findall(r"[a-z]+|\d+", spaced.lower())


def split_named_in(name: str) -> str | None:
    """Return the split that a name such as `Training`, `seg_test` or `x_val` means, if any."""
    return next((_SPLIT_NAMES[word] for word in words_in(name) if word in _SPLIT_NAMES), None)


def list_names(names: Sequence[object]) -> str:
    """Join names with commas, and shorten a long list."""
    shown = ", ".join(map(str, names[:_MAX_NAMES_SHOWN]))
    hidden = len(names) - _MAX_NAMES_SHOWN
    return f"{shown} and {hidden} more" if hidden > 0 else shown


class Dataset:
    """Numbered samples with their labels. `train` and `test` hold the numbers in each split."""

    shape: Shape | None = None

    def __init__(
        self, labels: Array, train_count: int, needs_test: bool, notes: list[str], content: bytes
    ) -> None:
        """Number the classes and split the samples. `content` is a sample of them, to digest."""
        self._names, numbered = np.unique(labels, return_inverse=True)
        self.classes, self.labels = len(self._names), numbered.astype(np.int32)
        self.digest = sha256(self.labels.tobytes() + content).hexdigest()[:16]
        self._notes = notes
        if unseen := np.setdiff1d(labels[train_count:], labels[:train_count]).tolist():
            raise BadInput(
                f"the test samples have classes that no training sample has: {list_names(unseen)}. "
                "Name or number the classes alike in both parts"
            )
        self.train, self.test = np.split(np.arange(len(labels)), [train_count])
        if needs_test and not self.test.size:
            order = np.random.default_rng(0).permutation(train_count)
            self.test, self.train = np.split(order, [-(-train_count // _HELD_OUT_EVERY)])
            notes.append("With no test part, a tenth of the samples is held out")
        if self.classes < 2 or not self.train.size:
            raise BadInput(
                "the data needs two classes or more, and samples to train on. Check --data-dir"
            )
        if self.classes > max(_HELD_OUT_EVERY, len(labels) / 2):
            raise BadInput(
                f"{len(labels)} samples have {self.classes} different labels, so they are not "
                "classes. Give a class for each sample"
            )

    def check_input_shape(self, shape: Shape) -> None:
        """Refuse a model's input that the samples cannot be resized or flattened to."""
        own, is_an_image = self.shape, len(shape) == 3
        if own is None and not (is_an_image and shape[2] in (1, 3)):
            raise BadInput(
                f"the model takes {shape}, which is not an image. Choose another, or give an .npz"
            )
        if own and not (own[2] in (1, shape[2]) if is_an_image else prod(own) == prod(shape)):
            raise BadInput(
                f"the model takes {shape}, and the images are {own}. Choose another model"
            )

    def description(self) -> Iterator[str]:
        """Yield header lines: the classes and counts found, and whatever was not used."""
        train, test = (
            np.bincount(self.labels[part], minlength=self.classes)
            for part in (self.train, self.test)
        )
        counts = [f"{name} {a}+{b}" for name, a, b in zip(self._names, train, test, strict=True)]
        yield one_line(f"{self.classes} classes, with training+test samples: {list_names(counts)}")
        yield from map(one_line, self._notes)
