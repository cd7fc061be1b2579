"""Finding and loading NCCL, and the codes of nccl.h."""

import ctypes
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from ctypes import byref, c_char_p, c_int, c_void_p
from functools import cache
from pathlib import Path

from allreduce_bench.devices.driver import call_c, function_address
from allreduce_bench.devices.vendors import own_vendor
from allreduce_bench.errors import BadInput, first_line
from allreduce_bench.frameworks.loading import torch_libraries

DATATYPES = {
    "int8": 0,
    "uint8": 1,
    "int32": 2,
    "int64": 4,
    "float16": 6,
    "float32": 7,
    "float64": 8,
    "bfloat16": 9,
    "f8e4m3": 10,
    "f8e5m2": 11,
}
OPS = {"sum": 0, "prod": 1, "max": 2, "min": 3, "avg": 4}
SYMMETRIC_WINDOW = 1

Version = tuple[int, ...]
_FILE_NAME = "libnccl.so.2"
_LINKER_CACHE = Path("/etc/ld.so.cache")
_INSTALL = "Load your site's NCCL module, or from the checkout run: pip install '.[cuda12]'"


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


class _SymbolInfo(ctypes.Structure):
    """The Dl_info of dladdr."""

    _fields_ = (("path", c_char_p), ("rest", c_void_p * 3))


class Nccl:
    """A loaded NCCL. `library` is NCCL itself, or a library that depends on it."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self.library, code, found = library, c_int(), _SymbolInfo()
        call_c(library, "ncclGetVersion", byref(code))
        self.version: Version = (code.value // 10000, code.value // 100 % 100, code.value % 100)
        call_c(ctypes.CDLL(None), "dladdr", self.address("ncclGetVersion"), byref(found))
        self.path = os.path.realpath(os.fsdecode(found.path))

    def has(self, function: str) -> bool:
        return hasattr(self.library, function)

    def address(self, function: str) -> int:
        return function_address(self.library, function)

    def describe(self, result: int) -> str:
        """Return NCCL's words for an error, and its last warning, which usually has the cause."""
        meaning, warning = self.library.ncclGetErrorString, self.library.ncclGetLastError
        meaning.restype = warning.restype = c_char_p
        text = b": ".join(filter(None, [meaning(result), warning(None)])).decode(errors="replace")
        if "Cuda failure 101" in text or "invalid device ordinal" in text:
            text += ". Let each rank see all of its host's GPUs, as srun --gpu-bind=none does"
        return " ".join(text.split())


@cache
def load_nccl() -> Nccl:
    """Load the NCCL that nccl-tests would be linked with here, or else pip's or PyTorch's."""
    process, vendor = ctypes.CDLL(None), own_vendor()
    if hasattr(process, "ncclGetVersion"):  # from LD_PRELOAD
        library = process
    elif vendor.driver_library and (path := next(filter(Path.exists, _candidate_paths()), None)):
        try:
            library = ctypes.CDLL(str(path))
        except OSError as error:
            raise BadInput(f"{path} does not load: {first_line(error)}. {_INSTALL}") from None
    elif torchs := torch_nccl():
        library = torchs.library
    else:
        raise BadInput(f"there is no {vendor.nccl.upper()} library. {_INSTALL}")
    nccl = Nccl(library)
    if not nccl.has("ncclGetLastError"):
        raise BadInput(f"{nccl.path} is older than NCCL 2.13. {_INSTALL}")
    return nccl


def torch_nccl() -> Nccl | None:
    """Return the NCCL that PyTorch has loaded, unless it has none or hides it."""
    with suppress(BadInput):
        if hasattr(library := torch_libraries(), "ncclGetVersion"):
            return Nccl(library)
    return None


def _candidate_paths() -> Iterator[Path]:
    """Yield the places where the dynamic linker would look, in its order, and then pip's.

    Asking the linker by name would not do: once PyTorch is loaded, it answers with PyTorch's.
    """
    for folder in filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)):
        yield Path(folder, _FILE_NAME)
    with suppress(OSError):
        cached = os.fsdecode(_LINKER_CACHE.read_bytes())
        yield from map(Path, re.findall(rf"(?<=\0)/[^\0]*/{re.escape(_FILE_NAME)}(?=\0)", cached))
    yield Path(sys.prefix, "lib", _FILE_NAME)  # conda's
    for folder in sys.path:
        yield Path(folder, "nvidia", "nccl", "lib", _FILE_NAME)
