"""The devices on this machine's PCI bus."""

from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from allreduce_bench.text import read_kernel_file

_DEVICES = Path("/sys/bus/pci/devices")


@dataclass(frozen=True)
class PciDevice:
    address: str  # such as 0000:18:00.0

    def read(self, name: str) -> str:
        """Return one of the kernel's attributes of the device, or "" if there is none."""
        return read_kernel_file(_DEVICES / self.address / name)

    @property
    def vendor(self) -> str:
        return self.read("vendor")

    @property
    def kind(self) -> str:
        """Its PCI class, in hexadecimal."""
        return self.read("class")

    def with_own_bridges(self) -> list["PciDevice"]:
        """Return the device, and the bridges of its vendor above it, which are part of the card."""
        path = (_DEVICES / self.address).resolve()
        upward = (PciDevice(place.name) for place in (path, *path.parents))
        return list(takewhile(lambda device: device.vendor == self.vendor, upward))

    def near_cores(self) -> set[int]:
        """Return the cores of the device's NUMA node, or none if the kernel does not say."""
        ranges = [part.split("-") for part in self.read("local_cpulist").split(",") if part]
        return {core for ends in ranges for core in range(int(ends[0]), int(ends[-1]) + 1)}


def pci_devices() -> list[PciDevice]:
    return [PciDevice(path.name) for path in _DEVICES.glob("*")]


def short_address(address: str) -> str:
    """Return a PCI address as the kernel writes it. NVML has a longer domain, and capitals."""
    domain, _, rest = address.lower().partition(":")
    return f"{int(domain, 16):04x}:{rest}"
