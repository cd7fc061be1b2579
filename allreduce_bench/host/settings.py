"""This process's settings, from its environment and from the libraries' own files."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from allreduce_bench.host import variables
from allreduce_bench.host.redaction import is_known
from allreduce_bench.units import MIB

_NAMES_AN_INPUT_FILE = ("_FILE", "_filename", "_TUNING", "_TUNING_BIN")
_LARGEST_FILE = 16 * MIB
_ASSIGNMENT = re.compile(r"^[ \t]*(\w+)[ \t]*=[ \t]*(.*?)[ \t\r]*$", re.MULTILINE)
_MCA_FLAG = re.compile(r"""^[^#\n]*?-mca[ \t]+(\w+)[ \t]+["']?([^\s"']*)""", re.MULTILINE)


class Settings(NamedTuple):
    recorded: dict[str, str]
    compared: dict[str, str]


def own_settings(open_mpi_files: Sequence[Path] = ()) -> Settings:
    """Name each setting by its variable, wherever it was made. The environment outranks a file.

    `open_mpi_files` are Open MPI's parameter files, the strongest first.
    """
    found: dict[str, str] = {}
    for prefix, path in reversed([*_files(open_mpi_files)]):
        text = os.fsdecode(_content(path))
        for name, value in (*_ASSIGNMENT.findall(text), *_MCA_FLAG.findall(text)):
            found[prefix + name] = value
    found |= os.environ
    settings = Settings(variables.recorded(found), variables.compared(found))
    for name in [*settings.recorded]:
        # Rules or a topology may change while their file keeps its name.
        is_an_input = name.endswith(_NAMES_AN_INPUT_FILE) and is_known(name)
        if is_an_input and (content := _content(Path(found[name]))):
            digest = sha256(content).hexdigest()[:8]
            settings.recorded[f"{name}.digest"] = settings.compared[f"{name}.digest"] = digest
    return settings


def _files(open_mpi_files: Sequence[Path]) -> Iterator[tuple[str, Path]]:
    """List each library's files, the strongest first, with the prefix that makes a variable."""
    home = Path(os.path.expanduser("~"))  # noqa: PTH111, as Path.home() raises where there is none
    for path in open_mpi_files or [home / ".openmpi/mca-params.conf"]:
        yield "OMPI_MCA_", path
    yield "", Path(os.environ.get("NCCL_CONF_FILE") or home / ".nccl.conf")
    yield "", Path("/etc/nccl.conf")
    for folder in (".", os.environ.get("UCX_CONFIG_DIR", "."), home, "/etc/ucx"):
        yield "", Path(folder, "ucx.conf")
    yield "", Path(os.environ.get("UCC_CONFIG_FILE") or home / "ucc.conf")
    yield "", Path("/etc/mpich.conf")


def _content(path: Path) -> bytes:
    """Read a file. A library takes one that cannot be read to be empty, and so do we."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(_LARGEST_FILE)
    return b""
