"""Images in a folder per class, perhaps under a folder per split."""

import unicodedata
from collections import Counter
from pathlib import Path

import numpy as np

from allreduce_bench.errors import BadInput
from allreduce_bench.units import counted
from model_bench.datasets.base import TEST, TRAIN, VALIDATION, Dataset, list_names, split_named_in

_SUPPORTED = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".jfif", ".jpe")
_UNSUPPORTED = (
    *(".webp", ".tif", ".tiff", ".heic", ".heif", ".avif", ".jp2", ".jxl"),
    *(".ppm", ".pgm", ".pbm", ".tga", ".dcm", ".exr"),
)
_REMEDY = "Make a folder per class, or train/ and test/ with a folder per class in each"


class ImageFolder(Dataset):
    def __init__(self, path: Path, needs_test: bool) -> None:
        notes: list[str] = []
        train_folder, test_folder = _find_splits(path, notes)
        train = _images_by_class(train_folder, notes)
        if not train:
            raise BadInput(
                f"{path} holds no images. Make a folder per class, with {', '.join(_SUPPORTED)} "
                "files in it, or give an .npz"
            )
        test = _images_by_class(test_folder, notes) if test_folder else {}
        train_names = {_casefold(name): name for name in train}
        files = [
            (train_names.get(_casefold(name), name), file)
            for classes in (train, test)
            for name, images in classes.items()
            for file in images
        ]
        self.files = [file for _, file in files]
        sample = [(file.name, file.stat().st_size) for file in self.files[:: -(-len(files) // 100)]]
        labels, train_count = np.array([name for name, _ in files]), sum(map(len, train.values()))
        super().__init__(labels, train_count, needs_test, notes, ascii(sample).encode())


def subfolders(path: Path) -> list[Path]:
    return [child for child in _children(path) if child.is_dir()]


def _children(path: Path) -> list[Path]:
    """Return a folder's entries in order, without hidden ones and folders such as __MACOSX."""
    return sorted(
        child
        for child in path.iterdir()
        if not (child.name.startswith(".") or (child.name.startswith("__") and child.is_dir()))
    )


def _find_splits(path: Path, notes: list[str]) -> tuple[Path, Path | None]:
    """Return the folder of the training classes, and that of the test classes if there is one."""
    # A class may be called `train` too, but it holds images, and a split holds folders.
    parts: dict[str, list[Path]] = {}
    for folder in subfolders(path):
        if (part := split_named_in(folder.name)) and subfolders(_unwrap(folder)):
            parts.setdefault(part, []).append(folder)
    if not any(len(subfolders(_unwrap(found[0]))) > 1 for found in parts.values()):
        _refuse_if_not_classes(path)
        return path, None
    if TRAIN not in parts or max(map(len, parts.values())) > 1:
        names = list_names([folder.name for folder in subfolders(path)])
        raise BadInput(f"cannot tell which of {names} in {path} to train and test on. {_REMEDY}")
    train, test = parts[TRAIN][0], next(iter(parts.get(TEST) or parts.get(VALIDATION, [])), None)
    if test:
        notes.append(f"The test samples are in {test.name}")
    if unused := [child.name for child in _children(path) if child not in (train, test)]:
        notes.append(f"Not used: {list_names(unused)}")
    return _unwrap(train), test and _unwrap(test)


def _unwrap(folder: Path) -> Path:
    """Return train/train/ for a train/ that holds nothing else, as archives often unpack so."""
    inner = folder / folder.name
    return inner if _children(folder) == [inner] and inner.is_dir() else folder


def _refuse_if_not_classes(path: Path) -> None:
    """Refuse subfolders that look like a wrapper or like splits, and not like classes."""
    folders = subfolders(path)
    if len(folders) == 1:
        raise BadInput(f"{path} holds only one folder. If the data is in it, give {folders[0]}")
    names = {_casefold(folder.name) for folder in folders}
    inside = Counter(_casefold(inner.name) for folder in folders for inner in subfolders(folder))
    parts = {split_named_in(folder.name) for folder in folders}
    signs = (
        sum(times > 1 for times in inside.values()) > 1,  # each holds the same classes
        len(names & inside.keys()) > 1 and len(names - inside.keys()) == 1,  # one copies the rest
        TRAIN in parts and parts & {TEST, VALIDATION},
        names & {"test", "testing", "val", "validation"},
    )
    if any(signs):
        raise BadInput(
            f"the folders in {path} ({list_names([folder.name for folder in folders])}) look like "
            f"parts of a dataset, not like its classes. {_REMEDY}"
        )


def _images_by_class(path: Path, notes: list[str]) -> dict[str, list[Path]]:
    classes: dict[str, list[Path]] = {}
    unused = [child for child in _children(path) if not child.is_dir()]
    for folder in subfolders(path):
        files = _files_under(folder)
        if unreadable := [file for file in files if file.suffix.lower() in _UNSUPPORTED]:
            raise BadInput(
                f"cannot read {counted(len(unreadable), 'image')} in {folder}, such as "
                f"{unreadable[0].name}. Convert them to one of {', '.join(_SUPPORTED)}"
            )
        unused += [file for file in files if file.suffix.lower() not in _SUPPORTED]
        if images := [file for file in files if file.suffix.lower() in _SUPPORTED]:
            classes[folder.name] = images
        else:
            notes.append(f"{folder} holds no images, so it is not a class")
    duplicates = [name for name, times in Counter(map(_casefold, classes)).items() if times > 1]
    if duplicates:
        raise BadInput(f"{path} has two folders named {duplicates[0]}. Merge or rename them")
    if unused:
        notes.append(
            f"Not used: {counted(len(unused), 'file')} in {path} outside the classes' images, "
            f"such as {unused[0].name}"
        )
    return classes


def _files_under(folder: Path) -> list[Path]:
    """Return all files below a folder, except in hidden ones such as .ipynb_checkpoints."""
    return [
        file
        for child in _children(folder)
        for file in (_files_under(child) if child.is_dir() else [child])
    ]


def _casefold(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip().casefold()
