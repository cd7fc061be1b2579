"""Images in a folder per class, perhaps under a folder per part."""

import unicodedata
from collections import Counter
from pathlib import Path

import numpy as np

from allreduce_bench.errors import BadInput
from allreduce_bench.units import counted
from model_bench.datasets.base import TEST, TRAIN, VALIDATION, Dataset, part_named_in, some

_READABLE = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".jfif", ".jpe")
_UNREADABLE = (
    *(".webp", ".tif", ".tiff", ".heic", ".heif", ".avif", ".jp2", ".jxl"),
    *(".ppm", ".pgm", ".pbm", ".tga", ".dcm", ".exr"),
)
_LAYOUT = "Make a folder per class, or train/ and test/ with a folder per class in each"

Classes = dict[str, list[Path]]  # each class's images, by its folder's name


class ImageFolder(Dataset):
    def __init__(self, path: Path, needs_test: bool) -> None:
        notes: list[str] = []
        train_folder, test_folder = _find_parts(path, notes)
        train = _read_classes(train_folder, notes)
        if not train:
            raise BadInput(
                f"{path} holds no images. Make a folder per class, with {', '.join(_READABLE)} "
                "files in it, or give an .npz"
            )
        test = _read_classes(test_folder, notes) if test_folder else {}
        spelling = {_folded(name): name for name in train}
        files = [
            (spelling.get(_folded(name), name), file)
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
    return sorted(child for child in path.iterdir() if not _is_hidden(child))


def _is_hidden(path: Path) -> bool:
    return path.name.startswith(".") or (path.name.startswith("__") and path.is_dir())


def _find_parts(path: Path, notes: list[str]) -> tuple[Path, Path | None]:
    """The folder of the training classes, and that of the test classes if there is one."""
    # A class may be called `train` too, but it holds images where a part holds folders.
    parts: dict[str, list[Path]] = {}
    for folder in subfolders(path):
        if (part := part_named_in(folder.name)) and subfolders(_unwrapped(folder)):
            parts.setdefault(part, []).append(folder)
    if not any(len(subfolders(_unwrapped(found[0]))) > 1 for found in parts.values()):
        _refuse_if_not_classes(path)
        return path, None
    if TRAIN not in parts or max(map(len, parts.values())) > 1:
        names = some([folder.name for folder in subfolders(path)])
        raise BadInput(f"cannot tell which of {names} in {path} to train and test on. {_LAYOUT}")
    train, test = parts[TRAIN][0], next(iter(parts.get(TEST) or parts.get(VALIDATION, [])), None)
    if test:
        notes.append(f"The test samples are in {test.name}")
    if unused := [child.name for child in _children(path) if child not in (train, test)]:
        notes.append(f"Not used: {some(unused)}")
    return _unwrapped(train), test and _unwrapped(test)


def _unwrapped(folder: Path) -> Path:
    """Unpacking an archive often leaves train/train/."""
    inner = folder / folder.name
    return inner if _children(folder) == [inner] and inner.is_dir() else folder


def _refuse_if_not_classes(path: Path) -> None:
    folders = subfolders(path)
    if len(folders) == 1:
        raise BadInput(f"{path} holds only one folder. If the data is in it, give {folders[0]}")
    names = {_folded(folder.name) for folder in folders}
    inside = Counter(_folded(inner.name) for folder in folders for inner in subfolders(folder))
    parts = {part_named_in(folder.name) for folder in folders}
    signs = (
        sum(times > 1 for times in inside.values()) > 1,  # each holds the same classes
        len(names & inside.keys()) > 1 and len(names - inside.keys()) == 1,  # one copies the rest
        TRAIN in parts and parts & {TEST, VALIDATION},
        names & {"test", "testing", "val", "validation"},
    )
    if any(signs):
        raise BadInput(
            f"the folders in {path} ({some([folder.name for folder in folders])}) look like parts "
            f"of a dataset, not like its classes. {_LAYOUT}"
        )


def _read_classes(path: Path, notes: list[str]) -> Classes:
    classes: Classes = {}
    unused = [child for child in _children(path) if not child.is_dir()]
    for folder in subfolders(path):
        files = _files_under(folder)
        if unreadable := [file for file in files if file.suffix.lower() in _UNREADABLE]:
            raise BadInput(
                f"cannot read {counted(len(unreadable), 'image')} in {folder}, such as "
                f"{unreadable[0].name}. Convert them to one of {', '.join(_READABLE)}"
            )
        unused += [file for file in files if file.suffix.lower() not in _READABLE]
        if images := [file for file in files if file.suffix.lower() in _READABLE]:
            classes[folder.name] = images
        else:
            notes.append(f"{folder} holds no images, so it is no class")
    twins = [name for name, times in Counter(map(_folded, classes)).items() if times > 1]
    if twins:
        raise BadInput(f"{path} has two folders that spell {twins[0]}. Merge them, or rename one")
    if unused:
        notes.append(
            f"Not used, as no image of a class: {counted(len(unused), 'file')} in {path}, such as "
            f"{unused[0].name}"
        )
    return classes


def _files_under(folder: Path) -> list[Path]:
    """Not those in hidden folders, such as .ipynb_checkpoints, which are copies."""
    return [
        file
        for child in _children(folder)
        for file in (_files_under(child) if child.is_dir() else [child])
    ]


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip().casefold()
