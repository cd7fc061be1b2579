"""Reading a safetensors checkpoint, given its folder, its index or any one of its files."""

import json
import re
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from allreduce_bench.cases.hugging_face import CONFIG
from allreduce_bench.errors import BadInput
from allreduce_bench.text import read_text
from allreduce_bench.units import MIB

_SUFFIX = ".safetensors"
_OTHER_FORMATS = (".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx")
_MAX_JSON_BYTES = 128 * MIB
_INDEX = re.compile(r"(.*\.)?index(\..*)?\.json", re.IGNORECASE)
_SHARD = re.compile(r"(?P<stem>.*?)(?P<number>\d{1,9})(?P<rest>[-_]of[-_](?P<total>\d{1,9})\D.*)")
# These are in the order in which transformers looks for them.
_DEFAULT_NAMES = ("model.safetensors", "model.safetensors.index.json")
_LFS_POINTER = b"version https://git-lfs"


class TensorHeader(NamedTuple):
    dtype: str
    shape: list[int]


class Checkpoint(NamedTuple):
    files: list[Path]
    tensors: dict[str, TensorHeader]


def is_checkpoint(path: Path) -> bool:
    """Return whether `path` means weights. A folder does, unless it has a config but none."""
    if path.is_dir():
        return bool(_checkpoint_files_in(path)) or not (path / CONFIG).exists()
    is_weights = path.name.lower().endswith(_OTHER_FORMATS) and path.exists()
    return is_weights or _is_safetensors(path.name) or bool(_INDEX.fullmatch(path.name))


def read_checkpoint(path: Path) -> Checkpoint:
    """Find all the files of a checkpoint, and read only their headers."""
    if path.is_dir():
        path = _find_checkpoint_in(path)
    if _INDEX.fullmatch(path.name):
        listed = _read_index(path)
    elif not _is_safetensors(path.name):
        raise BadInput(f"{path} is not a {_SUFFIX} file. Convert it, or give the model's {CONFIG}")
    elif not path.exists():
        raise BadInput(f"there is no file {path}. Check the path")
    else:
        indexes = map(_read_index, filter(_is_index, _checkpoint_files_in(path.parent)))
        listed = next((index for index in indexes if path.name in index.values()), {})
    files = _all_shards(path.parent, set(listed.values()) or {path.name}, bool(listed))
    tensors: dict[str, TensorHeader] = {}
    for file in files:
        header = _read_header(file)
        if repeats := header.keys() & tensors.keys():
            raise BadInput(
                f"{min(repeats)!r} is in {file} and in another shard, so they are not the parts of "
                "one model. Merge the checkpoint, or download it again"
            )
        tensors |= header
    if absent := listed.keys() - tensors.keys():
        raise BadInput(
            f"{path.parent / listed[min(absent)]} lacks {min(absent)!r}, which the index puts in "
            "it. Download both again"
        )
    return Checkpoint(files, tensors)


def numbered_siblings(file: Path) -> list[Path]:
    """List the files whose names differ only in numbers: other steps, or other ranks' parts."""
    parts = re.split(r"\d+", file.name)
    others = (other for other in _checkpoint_files_in(file.parent) if other.name != file.name)
    return [other for other in others if re.split(r"\d+", other.name) == parts]


def read_json(path: Path) -> object:
    text = read_text(path, _MAX_JSON_BYTES)
    _refuse_lfs_pointer(path, text[:100].encode())
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is not JSON: {error}. Download it again") from None


def _is_safetensors(name: str) -> bool:
    return name.lower().endswith(_SUFFIX)


def _is_index(file: Path) -> bool:
    return _SUFFIX in file.name.lower() and bool(_INDEX.fullmatch(file.name))


def _checkpoint_files_in(folder: Path) -> list[Path]:
    files = [file for file in sorted(folder.glob("*")) if not file.name.startswith(".")]
    return [file for file in files if _is_safetensors(file.name) or _is_index(file)]


def _find_checkpoint_in(folder: Path) -> Path:
    """Return the index or a file of the folder's checkpoint. Refuse if it has none or several."""
    files = _checkpoint_files_in(folder)
    for name in _DEFAULT_NAMES:
        if folder / name in files:
            return folder / name
    if not files:
        raise BadInput(f"{folder} holds no {_SUFFIX} file and no {CONFIG}. Give one that does")
    choices = list(filter(_is_index, files)) or [
        folder / name for name in _one_name_per_series(file.name for file in files)
    ]
    if len(choices) > 1:
        raise BadInput(
            f"{folder} holds {len(choices)} checkpoints, such as {choices[0].name} and "
            f"{choices[1].name}. Give the file or the index of one"
        )
    return choices[0]


def _read_index(path: Path) -> dict[str, str]:
    """Read an index, and return the name of each tensor's file."""
    index = read_json(path)
    listed = index.get("weight_map") if isinstance(index, dict) else None
    if not (listed and isinstance(listed, dict) and all(type(f) is str for f in listed.values())):
        raise BadInput(
            f"{path} has no weight_map from tensors to files. Give the model's {_DEFAULT_NAMES[1]}"
        )
    for name in sorted(set(listed.values())):
        # Check the name without resolving it, as the Hub's cache links each file to a blob outside.
        written = PureWindowsPath(name)
        if written.anchor or ".." in written.parts or not name.isprintable():
            raise BadInput(
                f"{path} lists {name[:200]!r}, which is not a file in its folder. Put the shards "
                "beside the index, and list them by name"
            )
        if not _is_safetensors(name):
            raise BadInput(
                f"{path} lists {name[:200]}, which is not a {_SUFFIX} file. Convert the "
                f"checkpoint, or give the model's {CONFIG}"
            )
    return {tensor: PureWindowsPath(name).as_posix() for tensor, name in listed.items()}


def _one_name_per_series(names: Iterable[str]) -> list[str]:
    """Return `names` with only one shard from each series such as model-00001-of-00004."""
    return list({_SHARD.sub(r"\g<stem>\g<rest>", name): name for name in sorted(names)}.values())


def _all_shards(folder: Path, names: set[str], has_index: bool) -> list[Path]:
    """Return the named files and the other shards of their series. Refuse if one is missing."""
    files = {_require_shard(folder, name) for name in sorted(names)}
    for shard in filter(None, map(_SHARD.fullmatch, _one_name_per_series(names))):
        digits = len(shard["number"])
        if (folder / f"{shard['stem']}1{shard['rest']}").exists():
            digits = 1  # not padded
        total, first = int(shard["total"]), f"{shard['stem']}{0:0{digits}}{shard['rest']}"
        # A few series start at 0, and only an index can tell whether those reach their total.
        optional = (0, total) if has_index and first in names else (0,)
        for number in range(total + 1):
            name = f"{shard['stem']}{number:0{digits}}{shard['rest']}"
            if number not in optional or (folder / name).exists():
                files.add(_require_shard(folder, name))
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda n: n[0].zfill(9), str(file)))


def _require_shard(folder: Path, name: str) -> Path:
    """Return the path of a shard, or raise BadInput if it is missing."""
    if not (folder / name).is_file():
        instead = f", or give {folder / CONFIG}" if (folder / CONFIG).exists() else ""
        raise BadInput(f"the shard {folder / name} is missing. Download it{instead}")
    return folder / name


def _read_header(path: Path) -> dict[str, TensorHeader]:
    from safetensors import SafetensorError, safe_open

    try:
        with path.open("rb") as start:
            _refuse_lfs_pointer(path, start.read(100))
        with safe_open(path, framework="numpy") as file:
            slices = {name: file.get_slice(name) for name in file.offset_keys()}
            return {name: TensorHeader(t.get_dtype(), t.get_shape()) for name, t in slices.items()}
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror or error}. Check the path") from None
    except SafetensorError as error:
        raise BadInput(
            f"{path} is cut short, or is not a safetensors file: {error}. Download it again"
        ) from None


def _refuse_lfs_pointer(path: Path, start: bytes) -> None:
    if start.startswith(_LFS_POINTER):
        raise BadInput(f"{path} is a Git LFS pointer, not the file itself. Run: git lfs pull")
