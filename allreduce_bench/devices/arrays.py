"""Arrays in the host's memory or a GPU's, and the libraries that compute on them.

The checker sees every buffer as signed integers of the element's width. numpy, CuPy and PyTorch
all have those, and spell slicing, reshaping, assigning and comparing them alike.
"""

import warnings
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from importlib import import_module
from importlib.util import find_spec
from typing import Any, TypeAlias, cast

import numpy as np

from allreduce_bench.cases.dtypes import Array, DType
from allreduce_bench.devices.vendors import own_vendor
from allreduce_bench.errors import BadInput, first_line
from allreduce_bench.frameworks.loading import load_torch

Integers: TypeAlias = Any  # an array of numpy or CuPy, or a tensor of PyTorch
_BYTE = np.dtype(np.uint8)


@dataclass(frozen=True)
class _GpuArray:
    """The place of a flat array in a GPU's memory. It can be sliced and viewed, but not read."""

    address: int
    nbytes: int
    dtype: DType = _BYTE

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def size(self) -> int:
        return self.nbytes // self.itemsize

    def __getitem__(self, part: slice) -> "_GpuArray":
        start, stop, _ = part.indices(self.size)
        nbytes = max(0, stop - start) * self.itemsize
        return _GpuArray(self.address + start * self.itemsize, nbytes, self.dtype)

    def view(self, dtype: DType) -> "_GpuArray":
        return replace(self, dtype=np.dtype(dtype))

    @property
    def __cuda_array_interface__(self) -> dict[str, object]:
        data = (self.address, False)
        return {"shape": (self.size,), "typestr": self.dtype.str, "data": data, "version": 2}


def gpu_bytes(address: int, size_bytes: int) -> Array:
    """Return GPU memory as a byte array, which can be laid out like a numpy array.

    Only an `ArrayLibrary` can read or write its elements.
    """
    return cast(Array, _GpuArray(address, size_bytes))


def as_integers(values: Array) -> Array:
    return values.view(np.dtype(f"i{values.itemsize}"))


class ArrayLibrary(ABC):
    """The library that computes on an operation's buffers, in the memory where they are."""

    name: str
    max_elements: int  # to compute on at a time, which bounds the temporary arrays

    @abstractmethod
    def view(self, buffer: Array) -> Integers:
        """Return a buffer's own memory as integers, without copying it."""

    @abstractmethod
    def upload(self, values: Array) -> Integers:
        """Return the bits of a host array as integers in the library's memory."""

    @abstractmethod
    def download(self, values: Integers) -> Array: ...

    def ones(self, rows: int, columns: int) -> Any:
        """Return a float32 matrix in the library's memory."""
        return np.ones((rows, columns), np.float32)

    def make_current(self) -> None:  # noqa: B027
        """Select the library's GPU for the calling thread, as every thread starts on GPU 0."""

    def wait(self) -> None:  # noqa: B027
        """Wait until everything that was asked of the library is done."""


class _Numpy(ArrayLibrary):
    name, max_elements = "numpy", 1 << 17

    def view(self, buffer: Array) -> Integers:
        return as_integers(buffer)

    def upload(self, values: Array) -> Integers:
        return as_integers(values)

    def download(self, values: Integers) -> Array:
        return np.asarray(values)


NUMPY = _Numpy()
_MAX_ELEMENTS_ON_A_GPU = 1 << 25


class _Cupy(ArrayLibrary):
    name, max_elements = "CuPy", _MAX_ELEMENTS_ON_A_GPU

    def __init__(self, index: int) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self._cupy = import_module("cupy")
        self._device = self._cupy.cuda.Device(index)
        self.make_current()

    def make_current(self) -> None:
        self._device.use()

    def view(self, buffer: Array) -> Integers:
        return self._cupy.asarray(as_integers(buffer))

    def upload(self, values: Array) -> Integers:
        return self._cupy.asarray(as_integers(values))

    def ones(self, rows: int, columns: int) -> Any:
        return self._cupy.ones((rows, columns), np.float32)

    def download(self, values: Integers) -> Array:
        return cast(Array, values.get())

    def wait(self) -> None:
        self._cupy.cuda.get_current_stream().synchronize()


class TorchArrays(ArrayLibrary):
    name, max_elements = "PyTorch", _MAX_ELEMENTS_ON_A_GPU

    def __init__(self, index: int) -> None:
        load_torch()
        import torch

        if not torch.cuda.is_available():
            raise BadInput("it sees no GPU")
        self._torch, self.device = torch, torch.device("cuda", index)
        self.make_current()

    def make_current(self) -> None:
        self._torch.cuda.set_device(self.device)

    def view(self, buffer: Array) -> Integers:
        return self._torch.as_tensor(as_integers(buffer), device=self.device)

    def upload(self, values: Array) -> Integers:
        return self._torch.as_tensor(as_integers(values), device=self.device)

    def ones(self, rows: int, columns: int) -> Any:
        return self._torch.ones(rows, columns, dtype=self._torch.float32, device=self.device)

    def download(self, values: Integers) -> Array:
        return cast(Array, values.cpu().numpy())

    def wait(self) -> None:
        self._torch.cuda.current_stream(self.device).synchronize()


def _install_advice() -> str:
    vendor = own_vendor()
    advice = f"Install a PyTorch built for {vendor.runtime}"
    cupy = ", or from the checkout run: pip install '.[cuda12]' (or cuda13)"
    return advice + cupy * bool(vendor.driver_library)


def gpu_arrays_missing() -> str | None:
    if find_spec("cupy") or find_spec("torch"):
        return None
    return f"neither CuPy nor PyTorch is installed, to check results on a GPU. {_install_advice()}"


def load_gpu_arrays(index: int) -> ArrayLibrary:
    """Return CuPy or else PyTorch, whichever computes on this GPU. Raise BadInput if neither."""
    problems = []
    for module, library_type in (("cupy", _Cupy), ("torch", TorchArrays)):
        if not find_spec(module):
            continue
        try:
            library = library_type(index)
            # CuPy compiles its kernels on first use, and that fails where it lacks NVRTC.
            bool((library.upload(np.zeros(2, np.int32)) != 0).any())
            return library
        except Exception as error:  # a build for other libraries fails in many ways
            problems.append(f"{library_type.name} ({first_line(error.__cause__ or error)})")
    failure = f"results cannot be checked on the GPU with {' or '.join(problems)}"
    raise BadInput(gpu_arrays_missing() or f"{failure}. {_install_advice()}")
