"""Real data on disk: an .npz, or a folder of images per class. It is read rightly, or refused."""

from pathlib import Path

from model_bench.datasets.arrays import Arrays
from model_bench.datasets.base import Dataset, Shape
from model_bench.datasets.folders import ImageFolder, subfolders

__all__ = ["Arrays", "Dataset", "ImageFolder", "Shape", "open_dataset"]


def open_dataset(path: Path, needs_test: bool) -> Dataset:
    if path.is_dir():
        archives = list(path.glob("*.npz"))
        if len(archives) != 1 or subfolders(path):
            return ImageFolder(path, needs_test)
        path = archives[0]
    return Arrays(path, needs_test)
