"""What each rank tells the others about itself, and what is saved of it."""

import os
import platform
import socket
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata
from typing import Any

from allreduce_bench.host import gpus, limits, network
from allreduce_bench.host.settings import own_settings
from allreduce_bench.version import VERSION

_PACKAGES = (
    "numpy",
    "mpi4py",
    "tensorflow",
    "keras",
    "horovod",
    "torch",
    "transformers",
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
    interfaces: dict[str, network.Interface]
    rdma_ports: dict[str, network.Interface]
    gpus: list[str]
    versions: dict[str, str]
    settings: dict[str, str]
    compared_settings: dict[str, str]


def own_facts(library: str = "") -> RankFacts:
    versions = {"allreduce-bench": VERSION, "python": platform.python_version(), "mpi": library}
    for package in _PACKAGES:
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    if driver := gpus.driver_version():
        versions["nvidia-driver"] = driver
    host, machine, settings = socket.gethostname(), limits.machine_id(), own_settings()
    return RankFacts(
        host=host,
        host_id=f"{host} {machine}",
        machine=machine,
        cores=frozenset(os.sched_getaffinity(0)),
        launcher_cores=frozenset(limits.launcher_cores()),
        cpu_quota=limits.cpu_quota(),
        processor=limits.processor_name(),
        memory=os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        shared_memory=limits.free_shared_memory(),
        kernel=platform.release(),
        interfaces=network.interfaces(),
        rdma_ports=network.rdma_ports(),
        gpus=gpus.models(),
        versions=versions,
        settings=settings.recorded,
        compared_settings=settings.compared,
    )


def threads_may_cost_the_network(facts: RankFacts) -> bool:
    """At thread level `multiple`, Open MPI silently trades a UCX that lacks threads for TCP."""
    pml = facts.settings.get("OMPI_MCA_pml", "")
    may_use_ucx = not pml or ("ucx" in pml) != pml.startswith("^")
    return facts.versions["mpi"].startswith("Open MPI") and bool(facts.rdma_ports) and may_use_ucx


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
                "gpus": rank.gpus,
                "rdma_ports": len(rank.rdma_ports),
                "gpu_driver": rank.versions.get("nvidia-driver"),
                "interfaces": {
                    name: interface._asdict()
                    for name, interface in (rank.interfaces | rank.rdma_ports).items()
                    if name != "lo"
                },
            }
            for rank in {rank.host_id: rank for rank in facts}.values()
        ],
    }
