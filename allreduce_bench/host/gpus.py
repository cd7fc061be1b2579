"""This machine's GPUs, as the kernel shows them. No CUDA is loaded here."""

import os
import re
from pathlib import Path

from allreduce_bench.host.limits import read_kernel_file

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_DRIVER = Path("/proc/driver/nvidia")
_DEVICE_FILES = Path("/dev")


def has_nvidia_gpu() -> bool:
    """Return whether there is an NVIDIA GPU, whether or not its driver works.

    The PCI bus shows one without a driver, and /dev shows one in a sandbox that has no bus.
    """
    return any(_DEVICE_FILES.glob("nvidia[0-9]*")) or any(
        read_kernel_file(device / "vendor") == "0x10de"
        and read_kernel_file(device / "class").startswith("0x03")
        for device in _PCI_DEVICES.glob("*")
    )


def are_hidden() -> bool:
    """Return whether CUDA_VISIBLE_DEVICES hides every GPU."""
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")


def visible_id(index: int) -> str:
    """Return the host's id for the GPU that this process knows by `index`."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    return (listed[index].strip() if index < len(listed) else "") or str(index)


def driver_version() -> str | None:
    found = re.search(r"Module.*?\s(\d+\.[\d.]+)\s", read_kernel_file(_DRIVER / "version"))
    return found[1] if found else None


def model_names() -> list[str]:
    cards = map(read_kernel_file, sorted(_DRIVER.glob("gpus/*/information")))
    return [name.strip() for card in cards for name in re.findall(r"^Model:(.*)", card, re.M)]
