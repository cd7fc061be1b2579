"""This process's settings, from its environment and from the libraries' own files."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from allreduce_bench.host import network, variables
from allreduce_bench.host.redaction import is_known_setting
from allreduce_bench.units import MIB

_INPUT_FILE_SUFFIXES = ("_FILE", "_filename", "_TUNING", "_TUNING_BIN")
_MAX_FILE_BYTES = 16 * MIB
_ASSIGNMENT = re.compile(r"^[ \t]*(\w+)[ \t]*=[ \t]*(.*?)[ \t\r]*$", re.MULTILINE)
_MCA_FLAG = re.compile(r"""^[^#\n]*?-mca[ \t]+(\w+)[ \t]+["']?([^\s"']*)""", re.MULTILINE)


class LibrarySettings(NamedTuple):
    recorded: dict[str, str]  # saved with the results
    compared: dict[str, str]  # expected to be equal on all ranks


def configured_variables(open_mpi_files: Sequence[Path] = ()) -> dict[str, str]:
    """Return the environment, with the variables that only the libraries' files set.

    `open_mpi_files` are Open MPI's parameter files, highest priority first.
    """
    found: dict[str, str] = {}
    for prefix, path in reversed([*_config_files(open_mpi_files)]):
        text = os.fsdecode(_read_or_empty(path))
        for name, value in (*_ASSIGNMENT.findall(text), *_MCA_FLAG.findall(text)):
            found[prefix + name] = value
    return found | dict(os.environ)


def own_settings(open_mpi_files: Sequence[Path] = ()) -> LibrarySettings:
    """Return those of the `configured_variables` that are saved, and those that are compared."""
    found = configured_variables(open_mpi_files)
    settings = LibrarySettings(variables.recorded(found), variables.compared(found))
    for name in [*settings.recorded]:
        # Rules or a topology may change while their file keeps its name.
        is_an_input = name.endswith(_INPUT_FILE_SUFFIXES) and is_known_setting(name)
        if is_an_input and (content := _read_or_empty(Path(found[name]))):
            digest = sha256(content).hexdigest()[:8]
            settings.recorded[f"{name}.digest"] = settings.compared[f"{name}.digest"] = digest
    return settings


def _config_files(open_mpi_files: Sequence[Path]) -> Iterator[tuple[str, Path]]:
    """Yield each library's files, highest priority first, with their variables' prefix."""
    home = Path(os.path.expanduser("~"))  # noqa: PTH111, as Path.home() raises where there is none
    for path in open_mpi_files or [home / ".openmpi/mca-params.conf"]:
        yield "OMPI_MCA_", path
    yield "", Path(os.environ.get("NCCL_CONF_FILE") or home / ".nccl.conf")
    yield "", Path("/etc/nccl.conf")
    for folder in (".", os.environ.get("UCX_CONFIG_DIR", "."), home, "/etc/ucx"):
        yield "", Path(folder, "ucx.conf")
    yield "", Path(os.environ.get("UCC_CONFIG_FILE") or home / "ucc.conf")
    yield "", Path("/etc/mpich.conf")


def _read_or_empty(path: Path) -> bytes:
    """Read a file. Like the libraries, treat one that cannot be read as empty."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(_MAX_FILE_BYTES)
    return b""


def keep_open_mpi_off_dead_ports() -> None:
    """Exclude the ports that have no link, as MPI would hang on one, unless the user chose."""
    is_chosen = any(name.startswith("OMPI_MCA_btl_tcp_if_") for name in configured_variables())
    if not is_chosen and (dead := network.addresses().keys() - network.interfaces().keys()):
        os.environ.update(OMPI_MCA_btl_tcp_if_exclude=",".join(["127.0.0.1/8", *sorted(dead)]))
