"""A record for each GPU vendor, and this machine's GPUs as the kernel shows them.

Nothing here loads a driver or a framework, so the launching process may call it too.
"""

import os
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from allreduce_bench.devices import driver_symbols
from allreduce_bench.devices.health import (
    GpuHealth,
    read_amd_busy_share,
    read_amd_health,
    read_nvidia_busy_share,
    read_nvidia_health,
)
from allreduce_bench.devices.pci import PciDevice, pci_devices
from allreduce_bench.text import read_kernel_file

_NVIDIA_DRIVER = Path("/proc/driver/nvidia")
_AMD_DRIVER = Path("/sys/module/amdgpu")
_AMD_TOPOLOGY = Path("/sys/class/kfd/kfd/topology/nodes")
_DEVICE_FILES = Path("/dev")
# PCI classes. A VGA controller may be no more than a server's console, and is not among them.
_COMPUTE_CLASSES = ("0x0302", "0x0380", "0x12")


@dataclass(frozen=True)
class Vendor:
    """How to find one vendor's GPUs, and the names of its libraries."""

    name: str
    pci_id: str
    pci_classes: tuple[str, ...]
    device_file: str  # a pattern under /dev that shows a GPU even where there is no PCI bus
    visibility_variables: tuple[str, ...]
    status_tool: str
    runtime: str  # the name that users know its programming interface by
    driver_library: str | None  # None if we must share PyTorch's, and then also its NCCL
    symbols: driver_symbols.Symbols
    nccl: str  # the name of its collective library, all of which have NCCL's interface
    driver_key: str  # the name under which its driver's version is recorded
    driver_version: Callable[[], str | None]
    model_names: Callable[[], list[str]]  # one for each GPU that the kernel's driver runs
    gpu_files: Callable[[], list[Path]]  # one for each GPU; a process needs access to it
    read_health: Callable[[str], GpuHealth]  # takes a PCI address
    read_busy_share: Callable[[str], float]  # of the last moment's time, by any process

    @property
    def remedy(self) -> str:
        """What to do if no GPU can be used."""
        return f"Check {self.status_tool} and {self.visibility_variables[0]}"

    def is_present(self) -> bool:
        """Return whether this machine has one of the vendor's GPUs, working or not."""
        return any(_DEVICE_FILES.glob(self.device_file)) or any(
            device.vendor == self.pci_id and device.kind.startswith(self.pci_classes)
            for device in pci_devices()
        )


def _nvidia_driver_version() -> str | None:
    found = re.search(r"Module.*?\s(\d+\.[\d.]+)\s", read_kernel_file(_NVIDIA_DRIVER / "version"))
    return found[1] if found else None


def _nvidia_model_names() -> list[str]:
    cards = map(read_kernel_file, sorted(_NVIDIA_DRIVER.glob("gpus/*/information")))
    return [name.strip() for card in cards for name in re.findall(r"^Model:(.*)", card, re.M)]


def _amd_gpus() -> list[dict[str, int]]:
    """Return the properties of each GPU in the compute driver's topology, which has CPUs too."""
    texts = map(read_kernel_file, sorted(_AMD_TOPOLOGY.glob("*/properties")))
    nodes = ({k: int(v) for k, v in re.findall(r"^(\w+) (\d+)$", text, re.M)} for text in texts)
    return [node for node in nodes if node.get("simd_count")]


def _amd_model_names() -> list[str]:
    def model_name(gpu: dict[str, int]) -> str:
        bus, slot = divmod(gpu.get("location_id", 0), 256)
        device = PciDevice(f"{gpu.get('domain', 0):04x}:{bus:02x}:{slot >> 3:02x}.0")
        return device.read("product_name") or f"AMD GPU {gpu.get('device_id', 0):#06x}"

    return list(map(model_name, _amd_gpus()))


NVIDIA = Vendor(
    name="NVIDIA",
    pci_id="0x10de",
    pci_classes=("0x03",),
    device_file="nvidia[0-9]*",
    visibility_variables=("CUDA_VISIBLE_DEVICES",),
    status_tool="nvidia-smi",
    runtime="CUDA",
    driver_library="libcuda.so.1",
    symbols=driver_symbols.CUDA,
    nccl="nccl",
    driver_key="nvidia-driver",
    driver_version=_nvidia_driver_version,
    model_names=_nvidia_model_names,
    gpu_files=lambda: list(_DEVICE_FILES.glob("nvidia[0-9]*")),
    read_health=read_nvidia_health,
    read_busy_share=read_nvidia_busy_share,
)
AMD = Vendor(
    name="AMD",
    pci_id="0x1002",
    pci_classes=_COMPUTE_CLASSES,
    device_file="kfd",
    visibility_variables=("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
    status_tool="rocm-smi",
    runtime="ROCm",
    driver_library=None,
    symbols=driver_symbols.HIP,
    nccl="rccl",
    driver_key="amdgpu-driver",
    driver_version=lambda: read_kernel_file(_AMD_DRIVER / "version") or None,
    model_names=_amd_model_names,
    gpu_files=lambda: [
        _DEVICE_FILES / f"dri/renderD{gpu.get('drm_render_minor')}" for gpu in _amd_gpus()
    ],
    read_health=read_amd_health,
    read_busy_share=read_amd_busy_share,
)
# NVIDIA comes first, since an AMD processor beside its GPUs may have a small GPU of its own.
VENDORS = (NVIDIA, AMD)


def own_vendor() -> Vendor:
    """Return the vendor of this machine's GPUs. If the kernel shows none, NVIDIA is tried."""
    return next((vendor for vendor in VENDORS if vendor.is_present()), NVIDIA)


def has_gpu() -> bool:
    """Return whether this machine has a GPU of any vendor, whether or not we can use it."""
    if any(vendor.is_present() for vendor in VENDORS):
        return True
    # A single device of another vendor may be part of the processor.
    others = Counter(one.vendor for one in pci_devices() if one.kind.startswith(_COMPUTE_CLASSES))
    return any(count > 1 for count in others.values())


def gpus_are_hidden() -> bool:
    """Return whether the user has hidden every GPU, as with CUDA_VISIBLE_DEVICES=-1."""
    return any(os.environ.get(name) in ("", "-1") for name in own_vendor().visibility_variables)


def count_visible_gpus() -> int:
    """Return how many GPUs a process that is started from this one may use."""
    if gpus_are_hidden():
        return 0
    vendor = own_vendor()
    lists = filter(None, map(os.environ.get, vendor.visibility_variables))
    accessible = sum(os.access(path, os.R_OK | os.W_OK) for path in vendor.gpu_files())
    return min([accessible, *(len(listed.strip(", ").split(",")) for listed in lists)])
