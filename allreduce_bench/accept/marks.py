"""What an all-reduce inside a GPU host should reach, by its NVLinks and by published figures."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from allreduce_bench.devices.health import SWITCH, GpuHealth
from allreduce_bench.units import GIB


class GpuState(NamedTuple):
    name: str
    address: str  # on the PCI bus
    capability: tuple[int, int] | None
    health: GpuHealth


class Mark(NamedTuple):
    """A published pass mark for nccl-tests' all-reduce on one kind of host."""

    model: str  # a pattern for the GPUs' name
    gpus: int
    busbw_gb_s: float
    size_bytes: int
    source: str  # the file of MARKS_SOURCE that has it
    is_one_board: bool = True  # the GPUs come wired together, so every such host is alike


MARKS_SOURCE = "Azure/azurehpc-health-checks"
MARKS = (
    Mark(r"\bH100 80GB HBM3", 8, 460, 16 * GIB, "conf/nd96isr_h100_v5.conf"),
    Mark(r"\bH200$", 8, 431, 16 * GIB, "conf/nd96isr_h200_v5.conf"),
    Mark(r"\bA100-SXM", 8, 228, 8 * GIB, "conf/nd96asr_v4.conf"),
    Mark(r"\bV100-SXM", 8, 110, 8 * GIB, "conf/nd40rs_v2.conf"),
    Mark(r"\bA100.*PCIe", 4, 25, 8 * GIB, "conf/nc96ads_a100_v4.conf", is_one_board=False),
    Mark(r"\bMI300X\b", 8, 314, 16 * GIB, "conf/nd96isr_mi300x_v5.conf"),
)
NVLINK_SOURCE = "NCCL's src/graph/topo.h"
# What NCCL reckons that one NVLink carries, by the GPU's compute capability.
_NVLINK_GB_S = {
    (6, 0): 18.0,
    (7, 0): 20.0,
    (8, 0): 20.0,
    (8, 6): 12.0,
    (9, 0): 20.6,
    (10, 0): 40.1,
    (10, 3): 40.1,
}


# How many NVLinks the GPUs of a board have, from NCCL's src/graph/xml.cc. Cards have fewer.
_NVLINKS_BY_MODEL = {
    r"\bV100-SXM": 6,
    r"\bA100-SXM": 12,
    r"\bH100 80GB HBM3|\bH200$|\bG?B[23]00\b": 18,
}
_MIN_GPUS_OF_A_BOARD = 4  # Fewer are a part of one, whose other links may be switched off.


def nominal_nvlinks(gpus: Sequence[GpuState]) -> int:
    """Return how many NVLinks each of these GPUs should have, or 0 if we do not know."""
    for model, links in _NVLINKS_BY_MODEL.items():
        if len(gpus) >= _MIN_GPUS_OF_A_BOARD and all(re.search(model, gpu.name) for gpu in gpus):
            return links
    return 0


def published_mark(gpus: Sequence[GpuState]) -> Mark | None:
    def fits(mark: Mark) -> bool:
        are_alike = all(re.search(mark.model, gpu.name, re.IGNORECASE) for gpu in gpus)
        return are_alike and len(gpus) == mark.gpus

    return next(filter(fits, MARKS), None)


def nvlink_gb_s(gpus: Sequence[GpuState]) -> float | None:
    """Return the bus bandwidth that NVLinks allow a ring of these GPUs, if they join all of them.

    It is the rate of the GPU with the fewest links to a switch or to the others. Where NVML shows
    no such links, as in some virtual machines, those of the model count.
    """
    link_gb_s = min(_NVLINK_GB_S.get(gpu.capability or (0, 0), 0) for gpu in gpus)
    return link_gb_s * (_joining_nvlinks(gpus) or nominal_nvlinks(gpus)) or None


def _joining_nvlinks(gpus: Sequence[GpuState]) -> int:
    ends = {SWITCH, *(gpu.address for gpu in gpus)}
    links = {gpu.address: [end for end in gpu.health.nvlinks if end in ends] for gpu in gpus}
    joined = {gpus[0].address}
    for _ in ends:
        joined |= {end for address in joined for end in links.get(address, ())}
        joined |= {address for address, own in links.items() if joined.intersection(own)}
    if len(gpus) < 2 or not joined >= links.keys():
        return 0  # Some of the traffic crosses PCIe, as with cards that are bridged in pairs.
    return min(map(len, links.values()))
