"""One GPU through its vendor's driver: what it is, its memory, its streams and its graphs."""

import ctypes
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from functools import cache, cached_property
from uuid import UUID

from allreduce_bench.devices.pci import PciDevice, short_address
from allreduce_bench.devices.vendors import Vendor, count_visible_gpus, own_vendor
from allreduce_bench.errors import BadInput, first_line
from allreduce_bench.frameworks.loading import torch_libraries

# CUDA and HIP agree on these numbers.
_NON_BLOCKING_STREAM = 1
_THREAD_LOCAL_CAPTURE = 1  # NCCL's own threads may allocate memory during a capture
_CAPABILITY_ATTRIBUTES = (75, 76)


class GpuError(RuntimeError):
    """The driver or NCCL has reported a failure."""


def call_c(library: ctypes.CDLL, name: str, *arguments: object) -> int:
    """Call a C function that returns a status. Each Python integer is passed as a machine word."""
    words = (c_void_p(value) if isinstance(value, int) else value for value in arguments)
    status: int = getattr(library, name)(*words)
    return status


def function_address(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(getattr(library, name), c_void_p).value or 0


class Driver:
    """A vendor's driver library, started."""

    def __init__(self, vendor: Vendor) -> None:
        self.vendor, self.symbols = vendor, vendor.symbols
        name = vendor.driver_library
        self.library = ctypes.CDLL(name) if name else torch_libraries()
        if not hasattr(self.library, self.symbols.init):
            raise OSError(f"this PyTorch was not built for {vendor.runtime}")
        self.call(self.symbols.init, 0)
        count = c_int()
        self.call(self.symbols.count_devices, byref(count))
        self.gpu_count = count.value

    def call(self, name: str, *arguments: object) -> None:
        if status := call_c(self.library, name, *arguments):
            raise GpuError(f"{name} failed: {self.describe(status)}")

    def create(self, name: str, *arguments: object) -> int:
        """Call a function that returns a handle or an address through its first argument."""
        made = c_void_p()
        self.call(name, byref(made), *arguments)
        return made.value or 0

    def describe(self, status: int) -> str:
        text = c_char_p()
        call_c(self.library, self.symbols.error_string, status, byref(text))
        return f"{(text.value or b'unknown error').decode()} ({self.vendor.runtime} error {status})"


@cache
def load_driver() -> Driver:
    """Start the driver of this machine's GPUs, or raise BadInput if it has no GPU to offer."""
    vendor = own_vendor()
    try:
        driver = Driver(vendor)
        if not driver.gpu_count:
            raise GpuError(f"{vendor.runtime} sees none")
    except (OSError, GpuError) as error:
        cause = first_line(error)
        raise BadInput(f"there is no GPU that can be used: {cause}. {vendor.remedy}") from None
    return driver


def count_gpus() -> int:
    """Return the number of GPUs that the driver lets this process use."""
    try:
        return load_driver().gpu_count
    except BadInput:
        return 0


def describe_lost_gpus() -> str | None:
    """Return a message if the driver can use only some of the GPUs that the kernel shows."""
    working, present, vendor = count_gpus(), count_visible_gpus(), own_vendor()
    if not 0 < working < present:
        return None
    return (
        f"there are {present} GPUs, but {vendor.runtime} finds only {working}. Check "
        f"{vendor.status_tool} and the kernel's log"
    )


class Gpu:
    """One of this process's GPUs. Naming it takes none of its memory; `make_current` does."""

    def __init__(self, driver: Driver, index: int) -> None:
        self.driver, self.vendor, self.index = driver, driver.vendor, index
        self._symbols = symbols = driver.symbols
        device, text = c_int(), ctypes.create_string_buffer(256)
        driver.call(symbols.get_device, byref(device), index)
        self._device = device.value
        driver.call(symbols.device_name, text, len(text), self._device)
        name = text.value.decode()
        driver.call(symbols.device_address, text, len(text), self._device)
        self.pci = PciDevice(short_address(text.value.decode()))
        # Where ROCm lacks its table of names, it calls every GPU "AMD Radeon Graphics".
        self.name = self.pci.read("product_name") or name
        driver.call(symbols.device_uuid, text, self._device)
        self.uuid = f"GPU-{UUID(bytes=text.raw[:16])}"

    @cached_property
    def capability(self) -> tuple[int, int] | None:
        """NVIDIA's compute capability, or None for another vendor's GPU."""
        if not (function := self._symbols.device_attribute):
            return None
        major, minor = values = c_int(), c_int()
        for value, attribute in zip(values, _CAPABILITY_ATTRIBUTES, strict=True):
            self.driver.call(function, byref(value), attribute, self._device)
        return major.value, minor.value

    @cached_property
    def _context(self) -> int:
        """The GPU's primary context, which NCCL, CuPy and the frameworks use too."""
        retain = self._symbols.retain_context
        return self.driver.create(retain, self._device) if retain else self._device

    def make_current(self) -> None:
        """Select this GPU for the calling thread. Every method below needs that."""
        self.driver.call(self._symbols.set_current, self._context)

    def free_bytes(self) -> int:
        free, total = c_size_t(), c_size_t()
        self.driver.call(self._symbols.memory_info, byref(free), byref(total))
        return free.value

    def allocate(self, size_bytes: int) -> int:
        return self.driver.create(self._symbols.allocate, size_bytes)

    def free(self, address: int) -> None:
        self.driver.call(self._symbols.free, address)


@cache
def _gpu_at(index: int) -> Gpu:
    return Gpu(load_driver(), index)


def gpu_of_rank(local_rank: int) -> Gpu:
    """Return the GPU of a host's n-th rank. A rank that was given only one GPU takes that one."""
    return _gpu_at(local_rank % load_driver().gpu_count)


class Stream:
    """A queue of work on the current GPU, which does not wait for other streams."""

    def __init__(self, driver: Driver) -> None:
        self._driver, self._symbols = driver, driver.symbols
        self.handle = driver.create(self._symbols.create_stream, _NON_BLOCKING_STREAM)

    def enqueue_upload(self, on_gpu: int, on_host: int, size_bytes: int) -> None:
        self._driver.call(self._symbols.upload, on_gpu, on_host, size_bytes, self.handle)

    def enqueue_download(self, on_host: int, on_gpu: int, size_bytes: int) -> None:
        self._driver.call(self._symbols.download, on_host, on_gpu, size_bytes, self.handle)

    def capture_graph(self, enqueue: Callable[[], None]) -> int:
        """Record the work that `enqueue` puts on the stream, and return it as a graph to launch."""
        driver, symbols, capture = self._driver, self._symbols, c_void_p()
        driver.call(symbols.begin_capture, self.handle, _THREAD_LOCAL_CAPTURE)
        enqueue()
        driver.call(symbols.end_capture, self.handle, byref(capture))
        graph = driver.create(symbols.instantiate_graph, capture, 0)
        driver.call(symbols.destroy_capture, capture)
        return graph

    def destroy_graph(self, graph: int) -> None:
        self._driver.call(self._symbols.destroy_graph, graph)

    def close(self) -> None:
        self._driver.call(self._symbols.destroy_stream, self.handle)
