"""This machine's network interfaces."""

import re
import socket
from ipaddress import IPv4Interface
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
    listed = psutil.net_if_addrs()
    return {
        name: Interface(state.speed or None, state.mtu, _is_physical(name))
        for name, state in psutil.net_if_stats().items()
        if state.isup and any(one.family == socket.AF_INET for one in listed.get(name, ()))
    }


def _is_physical(name: str) -> bool:
    driver = _INTERFACES / name / "device" / "driver"
    return driver.exists() and driver.resolve().name not in _VIRTUAL_DRIVERS


def rdma_ports() -> dict[str, Interface]:
    """Return the active RDMA ports, by `device:port`. The kernel does not show their MTU."""
    found = {}
    for name, port in rdma_folders().items():
        if "ACTIVE" in read_kernel_file(port / "state"):
            gbit_s = re.match(r"[\d.]+(?= Gb)", read_kernel_file(port / "rate"))
            speed = round(float(gbit_s[0]) * 1000) if gbit_s else None
            found[name] = Interface(speed, None)
    return found


def addresses() -> dict[str, str]:
    """Return the IPv4 address and prefix of each interface to other hosts, even if it is down.

    One with no device and no subnet, such as flannel.1, is the end of a tunnel over another.
    """
    found = {}
    for name, entries in psutil.net_if_addrs().items():
        own = [one for one in entries if one.family == socket.AF_INET and one.netmask]
        if own and ":" not in name and not name.startswith(LOCAL_INTERFACES):  # eth0:1 is an alias
            address = IPv4Interface(f"{own[0].address}/{own[0].netmask}")
            if address.network.num_addresses > 1 or has_device(name):
                found[name] = str(address)
    return found


def has_device(interface: str) -> bool:
    return (_INTERFACES / interface / "device").exists()


def is_plugged_in(interface: str) -> bool:
    """Return whether this is a device's own interface, and has a link."""
    return has_device(interface) and read_kernel_file(_INTERFACES / interface / "carrier") == "1"


def interface_folder(interface: str) -> Path:
    return _INTERFACES / interface


def rdma_folders() -> dict[str, Path]:
    """Return the kernel's folder of each RDMA port, by `device:port`."""
    folders = sorted(_RDMA_DEVICES.glob("*/ports/*"))
    return {f"{folder.parent.parent.name}:{folder.name}": folder for folder in folders}
