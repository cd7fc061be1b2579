"""The kernel's counters of this host's network ports, RDMA ports included."""

from pathlib import Path
from typing import NamedTuple

import psutil

from allreduce_bench.host import network
from allreduce_bench.text import read_kernel_file

_TCP_COUNTERS = Path("/proc/net/snmp")
# For each field, the files in an RDMA port's folder that add up to it. InfiniBand and RoCE have
# `counters`, and count data in words of four bytes. EFA has only `hw_counters`.
_RDMA_FILES = {
    "packets": "counters/port_xmit_packets counters/port_rcv_packets hw_counters/rx_pkts",
    "errors": "counters/symbol_error counters/port_rcv_errors counters/local_link_integrity_errors",
    "drops": "counters/port_xmit_discards hw_counters/rx_drops",
    "state_changes": "counters/link_downed counters/link_error_recovery",
}


class PortCounters(NamedTuple):
    sent_bytes: int
    received_bytes: int
    packets: int  # in both directions, as are the next two
    errors: int
    drops: int

    def since(self, earlier: "PortCounters") -> "PortCounters":
        """Return how much each has grown. One that was reset meanwhile has not."""
        return PortCounters(*(max(0, new - old) for new, old in zip(self, earlier, strict=True)))


def port_counters() -> dict[str, PortCounters]:
    found = {
        name: PortCounters(
            own.bytes_sent,
            own.bytes_recv,
            own.packets_sent + own.packets_recv,
            own.errin + own.errout,
            own.dropin + own.dropout,
        )
        for name, own in psutil.net_io_counters(pernic=True).items()
        if not name.startswith(network.LOCAL_INTERFACES)
    }
    for name, port in network.rdma_folders().items():
        counts = (_total(port, _RDMA_FILES[field]) for field in ("packets", "errors", "drops"))
        sent, received = _rdma_bytes(port, "xmit", "tx"), _rdma_bytes(port, "rcv", "rx")
        found[name] = PortCounters(sent, received, *counts)
    return found


def sent_bytes() -> dict[str, int]:
    """Return only the bytes that each port has sent, as each RDMA counter is slow to read."""
    sent = {name: own.bytes_sent for name, own in psutil.net_io_counters(pernic=True).items()}
    return sent | {
        name: _rdma_bytes(port, "xmit", "tx") for name, port in network.rdma_folders().items()
    }


def state_changes(port: str) -> int:
    """Return how often a port's link has gone down or come up, or has had to be retrained."""
    if folder := network.rdma_folders().get(port):
        return _total(folder, _RDMA_FILES["state_changes"])
    return _total(network.interface_folder(port), "carrier_changes")


def tcp_segments() -> tuple[int, int]:
    """Return how many TCP segments the whole host has sent, and how many it has sent again."""
    lines = [line.split() for line in read_kernel_file(_TCP_COUNTERS).splitlines()]
    counts = dict(zip(*(line for line in lines if line[0] == "Tcp:"), strict=True))
    return int(counts.get("OutSegs", 0)), int(counts.get("RetransSegs", 0))


def _rdma_bytes(port: Path, infiniband: str, efa: str) -> int:
    words = _total(port, f"counters/port_{infiniband}_data")
    return 4 * words or _total(port, f"hw_counters/{efa}_bytes")


def _total(folder: Path, files: str) -> int:
    texts = (read_kernel_file(folder / name) for name in files.split())
    return sum(int(text) for text in texts if text.isdecimal())
