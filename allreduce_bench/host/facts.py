"""What each rank tells the others about itself, and what is saved of it."""

import os
import platform
import socket
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import psutil

from allreduce_bench.host import limits, variables
from allreduce_bench.version import VERSION

_PACKAGES = (
    "numpy",
    "mpi4py",
    "tensorflow",
    "keras",
    "horovod",
    "cupy-cuda12x",
    "cupy-cuda13x",
    "nvidia-nccl-cu12",
    "nvidia-nccl-cu13",
)


@dataclass(frozen=True)
class RankFacts:
    host: str
    host_id: str  # the same for the ranks of one host: those of one name that can share memory
    machine: str  # the same for containers too, which share its cores and memory
    cores: frozenset[int]
    launcher_cores: frozenset[int]
    cpu_quota: float
    processor: str
    memory: int
    shared_memory: int
    kernel: str
    interfaces: frozenset[str]
    versions: dict[str, str]
    settings: dict[str, str]
    setting_digests: dict[str, str]


def own_facts(library: str = "") -> RankFacts:
    versions = {"allreduce-bench": VERSION, "python": platform.python_version(), "mpi": library}
    for package in _PACKAGES:
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    host, machine = socket.gethostname(), limits.machine_id()
    link_state = psutil.net_if_stats()
    return RankFacts(
        host=host,
        host_id=f"{host} {machine}",
        machine=machine,
        cores=frozenset(os.sched_getaffinity(0)),
        launcher_cores=frozenset(limits.launcher_cores()),
        cpu_quota=limits.cpu_quota(),
        processor=limits.processor_name(),
        memory=psutil.virtual_memory().total,
        shared_memory=limits.free_shared_memory(),
        kernel=platform.release(),
        interfaces=frozenset(
            name
            for name, addresses in psutil.net_if_addrs().items()
            if name in link_state
            and link_state[name].isup
            and any(address.family == socket.AF_INET for address in addresses)
        ),
        versions=versions,
        settings=variables.recorded(os.environ),
        setting_digests=variables.digests(os.environ),
    )


def describe_environment(facts: Sequence[RankFacts]) -> dict[str, Any]:
    """The part of the facts that is saved beside the results."""
    ranks_on = Counter(rank.host_id for rank in facts)
    return {
        "versions": facts[0].versions,
        "settings": facts[0].settings,
        "hosts": [
            {
                "name": rank.host,
                "ranks": ranks_on[rank.host_id],
                "processor": rank.processor,
                "cores": len(rank.launcher_cores),
                "cores_per_rank": len(rank.cores),
                "memory_gib": round(rank.memory / 2**30),
                "kernel": rank.kernel,
            }
            for rank in {rank.host_id: rank for rank in facts}.values()
        ],
    }
