"""Real data on disk: an .npz, or a folder of images per class. Ambiguous layouts are refused."""

from pathlib import Path

from model_bench.datasets.arrays import NpzDataset
from model_bench.datasets.base import Dataset, Shape
from model_bench.datasets.folders import ImageFolder, subfolders

__all__ = ["Dataset", "ImageFolder", "NpzDataset", "Shape", "open_dataset"]


def open_dataset(path: Path, needs_test: bool) -> Dataset:
    """Open an .npz, a folder that holds just one, or a folder of images."""
    if path.is_dir():
        archives = list(path.glob("*.npz"))
        if len(archives) != 1 or subfolders(path):
            return ImageFolder(path, needs_test)
        path = archives[0]
    return NpzDataset(path, needs_test)
