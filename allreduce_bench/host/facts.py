"""The facts that each rank tells the others about its host, and the part of them that is saved."""

import os
import platform
import socket
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata

from allreduce_bench.devices.vendors import VENDORS, own_vendor
from allreduce_bench.host import limits, network
from allreduce_bench.host.names import own_host_name
from allreduce_bench.host.settings import own_settings
from allreduce_bench.version import VERSION

_CUDA_PACKAGES = ("cupy-cuda12x", "cupy-cuda13x", "nvidia-nccl-cu12", "nvidia-nccl-cu13")
_PACKAGES = ("numpy", "mpi4py", "tensorflow", "keras", "horovod", "torch", "transformers")


@dataclass(frozen=True)
class RankFacts:
    host: str  # its name in every line and file
    hostname: str  # its own, by which libraries connect to it
    host_id: str  # equal for ranks that have the same host name and can share memory
    machine: str  # equal for all containers on a machine, which share its cores and memory
    cores: frozenset[int]  # those that this rank may run on
    launcher_cores: frozenset[int]
    cpu_quota: float
    processor: str
    memory: int
    shared_memory: int  # free bytes in /dev/shm
    kernel: str
    interfaces: dict[str, network.Interface]
    rdma_ports: dict[str, network.Interface]
    gpus: list[str]
    versions: dict[str, str]
    settings: dict[str, str]
    compared_settings: dict[str, str]
    addresses: dict[str, str]  # by interface, to find the networks that hosts share; not saved

    @property
    def ports(self) -> dict[str, network.Interface]:
        """Its working ports to other hosts, by name."""
        found = (self.interfaces | self.rdma_ports).items()
        return {name: port for name, port in found if not name.startswith(network.LOCAL_INTERFACES)}

    def port_gb_s(self, name: str | None = None) -> float:
        """Return the speed of this physical port, or else of the fastest, or 0 if it is unknown."""
        ports = (port for own, port in self.ports.items() if not name or own in name.split("+"))
        return max((port.mbit_s or 0 for port in ports if port.is_physical), default=0) / 8000

    @property
    def gpu_driver(self) -> dict[str, str]:
        """The entry of `versions` for the GPUs' driver, if there is one."""
        keys = [vendor.driver_key for vendor in VENDORS]
        return {name: version for name, version in self.versions.items() if name in keys}


def own_host_id() -> str:
    """Return an id that is equal for the processes that have one host name on one machine."""
    return f"{socket.gethostname()} {limits.machine_id()}"


def own_facts(library: str = "") -> RankFacts:
    """Collect this process's facts. `library` is the name and version of its MPI."""
    versions = {"allreduce-bench": VERSION, "python": platform.python_version(), "mpi": library}
    for package in (*_PACKAGES, *_CUDA_PACKAGES):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    vendor = own_vendor()
    if driver := vendor.driver_version():
        versions[vendor.driver_key] = driver
    machine, settings = limits.machine_id(), own_settings()
    return RankFacts(
        host=own_host_name(),
        hostname=socket.gethostname(),
        host_id=own_host_id(),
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
        gpus=vendor.model_names(),
        versions=versions,
        settings=settings.recorded,
        compared_settings=settings.compared,
        addresses=network.addresses(),
    )


def thread_multiple_may_disable_ucx(facts: RankFacts) -> bool:
    """Return whether MPI_THREAD_MULTIPLE may make Open MPI silently fall back from UCX to TCP.

    That happens if UCX was built without thread support.
    """
    pml = facts.settings.get("OMPI_MCA_pml", "")
    may_use_ucx = not pml or ("ucx" in pml) != pml.startswith("^")
    return facts.versions["mpi"].startswith("Open MPI") and bool(facts.rdma_ports) and may_use_ucx


def describe_environment(facts: Sequence[RankFacts]) -> dict[str, object]:
    """Return the part of the facts that is saved beside the results."""
    ranks_on = Counter(rank.host_id for rank in facts)
    return {
        "versions": facts[0].versions,
        "settings": facts[0].settings,
        "hosts": [
            {
                "name": rank.host,
                "hostname": rank.hostname,
                "ranks": ranks_on[rank.host_id],
                "processor": rank.processor,
                "cores": len(rank.launcher_cores),
                "cores_per_rank": len(rank.cores),
                "memory_gib": round(rank.memory / 2**30),
                "kernel": rank.kernel,
                "gpus": rank.gpus,
                "rdma_ports": len(rank.rdma_ports),
                "gpu_driver": next(iter(rank.gpu_driver.values()), None),
                "interfaces": {
                    name: interface._asdict()
                    for name, interface in (rank.interfaces | rank.rdma_ports).items()
                    if name != "lo"
                },
            }
            for rank in {rank.host_id: rank for rank in facts}.values()
        ],
    }
