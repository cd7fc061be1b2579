"""This machine's network interfaces."""

import re
import socket
from pathlib import Path
from typing import NamedTuple

import psutil

from allreduce_bench.text import read_kernel_file

LOCAL_INTERFACES = ("lo", "docker", "virbr", "br-", "cni")
_INTERFACES = Path("/sys/class/net")
_VIRTUAL_DRIVERS = ("virtio_net", "hv_netvsc", "vmxnet3", "vif")
_RDMA_DEVICES = Path("/sys/class/infiniband")  # RoCE and EFA are there too


class Interface(NamedTuple):
    mbit_s: int | None
    mtu: int | None
    is_physical: bool = True  # the speed that a virtual interface reports is meaningless


def interfaces() -> dict[str, Interface]:
    """Return the interfaces that are up and have an IPv4 address, by name."""
    addresses = psutil.net_if_addrs()
    return {
        name: Interface(state.speed or None, state.mtu, _is_physical(name))
        for name, state in psutil.net_if_stats().items()
        if state.isup and any(one.family == socket.AF_INET for one in addresses.get(name, ()))
    }


def _is_physical(name: str) -> bool:
    driver = _INTERFACES / name / "device" / "driver"
    return driver.exists() and driver.resolve().name not in _VIRTUAL_DRIVERS


def rdma_ports() -> dict[str, Interface]:
    """Return the active RDMA ports, by `device:port`. The kernel does not show their MTU."""
    found = {}
    for port in sorted(_RDMA_DEVICES.glob("*/ports/*")):
        if "ACTIVE" in read_kernel_file(port / "state"):
            gbit_s = re.match(r"[\d.]+(?= Gb)", read_kernel_file(port / "rate"))
            speed = round(float(gbit_s[0]) * 1000) if gbit_s else None
            found[f"{port.parent.parent.name}:{port.name}"] = Interface(speed, None)
    return found


def sent_bytes() -> dict[str, int]:
    """Return how many bytes each network port has sent so far, RDMA ports included."""
    counters = psutil.net_io_counters(pernic=True).items()
    sent = {name: own.bytes_sent for name, own in counters if not name.startswith(LOCAL_INTERFACES)}
    for port in _RDMA_DEVICES.glob("*/ports/*"):
        if (words := read_kernel_file(port / "counters/port_xmit_data")).isdecimal():
            sent[f"{port.parent.parent.name}:{port.name}"] = 4 * int(words)
    return sent
