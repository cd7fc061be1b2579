"""Reading the state of a GPU's links, and whether it is in use."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import Any

from allreduce_bench.devices.pci import PciDevice, short_address

SWITCH = "NVSwitch"


@dataclass(frozen=True)
class GpuHealth:
    pcie_lanes: int | None = None
    # The far end of each active NVLink: a GPU's PCI address, SWITCH, or "" for anything else.
    nvlinks: tuple[str, ...] = ()
    problem: str | None = None  # why the links could not be read


def read_amd_health(address: str) -> GpuHealth:
    # The GPU's own link is inside the card. The link to the slot is that of its topmost bridge.
    widths = [device.read("current_link_width") for device in PciDevice(address).with_own_bridges()]
    if not (lanes := [int(width) for width in widths if width.isdecimal() and int(width)]):
        return GpuHealth(problem="the kernel does not show the PCIe link's width")
    return GpuHealth(min(lanes))


def read_nvidia_health(address: str) -> GpuHealth:
    try:
        nvml = import_module("pynvml")
    except ImportError:
        return GpuHealth(problem="nvidia-ml-py is not installed")
    try:
        with _nvidia_gpu(nvml, address) as gpu:
            return _query_links(nvml, gpu)
    except nvml.NVMLError as error:
        return GpuHealth(problem=f"NVML failed: {error}")


def read_amd_busy_share(address: str) -> float:
    percent = PciDevice(address).read("gpu_busy_percent")
    return int(percent) / 100 if percent.isdecimal() else 0.0


def read_nvidia_busy_share(address: str) -> float:
    """Return the share of the last second or less in which a kernel ran, or 0 if it is unknown."""
    with suppress(ImportError):
        nvml = import_module("pynvml")
        with suppress(nvml.NVMLError), _nvidia_gpu(nvml, address) as gpu:
            return float(nvml.nvmlDeviceGetUtilizationRates(gpu).gpu / 100)
    return 0.0


@contextmanager
def _nvidia_gpu(nvml: ModuleType, address: str) -> Iterator[object]:
    nvml.nvmlInit()
    try:
        yield nvml.nvmlDeviceGetHandleByPciBusId(address)
    finally:
        nvml.nvmlShutdown()


def _query_links(nvml: ModuleType, gpu: object) -> GpuHealth:
    def ask(query: Callable[..., Any], *arguments: int) -> Any:
        """Return NVML's answer, or None if this GPU has no such link or property."""
        with suppress(nvml.NVMLError_NotSupported, nvml.NVMLError_InvalidArgument):
            return query(gpu, *arguments)

    def far_end(link: int) -> str:
        kind = ask(nvml.nvmlDeviceGetNvLinkRemoteDeviceType, link)
        if kind == nvml.NVML_NVLINK_DEVICE_TYPE_SWITCH:
            return SWITCH
        is_gpu = kind == nvml.NVML_NVLINK_DEVICE_TYPE_GPU
        peer = is_gpu and ask(nvml.nvmlDeviceGetNvLinkRemotePciInfo, link)
        return short_address(peer.busId) if peer else ""

    links = range(nvml.NVML_NVLINK_MAX_LINKS)
    active = [link for link in links if ask(nvml.nvmlDeviceGetNvLinkState, link)]
    # The link's generation is not read, as a healthy GPU lowers it while it is idle.
    return GpuHealth(ask(nvml.nvmlDeviceGetCurrPcieLinkWidth), tuple(map(far_end, active)))
