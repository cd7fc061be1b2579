"""What each rank tells the others about itself, and what is saved of it."""

import os
import platform
import socket
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256
from importlib import metadata
from typing import Any

import psutil

from allreduce_bench.host import limits as host
from allreduce_bench.version import VERSION
from allreduce_bench.world.launchers import launcher_cores

COMPARED_PREFIXES = ("NCCL_", "HOROVOD_", "OMPI_MCA_")
# Only these have their values saved or shown. Of the rest, a digest tells whether they differ.
RECORDED_SETTINGS = frozenset(
    """
    NCCL_ALGO NCCL_PROTO NCCL_DEBUG NCCL_BUFFSIZE NCCL_NET NCCL_NET_GDR_LEVEL NCCL_CROSS_NIC
    NCCL_SOCKET_IFNAME NCCL_IB_DISABLE NCCL_IB_HCA NCCL_IB_GID_INDEX NCCL_P2P_DISABLE
    NCCL_P2P_LEVEL NCCL_SHM_DISABLE NCCL_MIN_NCHANNELS NCCL_MAX_NCHANNELS NCCL_NVLS_ENABLE
    HOROVOD_FUSION_THRESHOLD HOROVOD_CYCLE_TIME HOROVOD_CACHE_CAPACITY HOROVOD_AUTOTUNE
    HOROVOD_HIERARCHICAL_ALLREDUCE HOROVOD_CPU_OPERATIONS HOROVOD_CONTROLLER
    OMPI_MCA_pml OMPI_MCA_btl OMPI_MCA_mtl OMPI_MCA_coll OMPI_MCA_osc OMPI_MCA_btl_tcp_if_include
    OMPI_MCA_btl_tcp_if_exclude OMPI_MCA_mpi_yield_when_idle
    OMPI_MCA_coll_tuned_allreduce_algorithm OMPI_MCA_hwloc_base_binding_policy
    UCX_TLS UCX_NET_DEVICES FI_PROVIDER OMP_NUM_THREADS MALLOC_TRIM_THRESHOLD_ MALLOC_MMAP_MAX_
    """.split()  # noqa: SIM905
)
# Launchers give each rank or host its own value of these.
_PER_RANK_PREFIXES = (
    *(f"OMPI_MCA_{part}" for part in ("orte_", "ess", "pmix", "plm", "initial_wdir", "shmem_")),
    *(f"HOROVOD_{part}" for part in ("RANK", "LOCAL_", "CROSS_", "HOSTNAME")),
    "OMPI_MCA_mpi_oversubscribe",
    "OMPI_MCA_mpi_yield_when_idle",
    "OMPI_MCA_cpu_type",
    "NCCL_HOSTID",
)
_PACKAGES = ("numpy", "mpi4py", "tensorflow", "keras", "horovod", "cupy-cuda12x", "cupy-cuda13x")


@dataclass(frozen=True)
class RankFacts:
    host: str
    machine: str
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


def own_facts(library: str) -> RankFacts:
    versions = {"allreduce-bench": VERSION, "python": platform.python_version(), "mpi": library}
    for package in _PACKAGES:
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    link_state = psutil.net_if_stats()
    return RankFacts(
        host=socket.gethostname(),
        machine=host.machine_id(),
        cores=frozenset(os.sched_getaffinity(0)),
        launcher_cores=frozenset(launcher_cores()),
        cpu_quota=host.cpu_quota(),
        processor=host.processor_name(),
        memory=psutil.virtual_memory().total,
        shared_memory=host.free_shared_memory(),
        kernel=platform.release(),
        interfaces=frozenset(
            name
            for name, addresses in psutil.net_if_addrs().items()
            if name in link_state
            and link_state[name].isup
            and any(address.family == socket.AF_INET for address in addresses)
        ),
        versions=versions,
        settings={name: os.environ[name] for name in sorted(RECORDED_SETTINGS & set(os.environ))},
        setting_digests={
            name: sha256(os.fsencode(value)).hexdigest()[:16]
            for name, value in os.environ.items()
            if name.startswith(COMPARED_PREFIXES) and not name.startswith(_PER_RANK_PREFIXES)
        },
    )


def by_machine(facts: Sequence[RankFacts]) -> list[list[RankFacts]]:
    machines: dict[str, list[RankFacts]] = {}
    for rank in facts:
        machines.setdefault(rank.machine, []).append(rank)
    return list(machines.values())


def usable_cores(neighbours: Sequence[RankFacts]) -> float:
    """The cores that the ranks of one machine have between them."""
    quota = sum({rank.host: rank.cpu_quota for rank in neighbours}.values())
    return min(len(frozenset().union(*(rank.cores for rank in neighbours))), quota)


def is_oversubscribed(facts: Sequence[RankFacts]) -> bool:
    return any(len(ranks) > usable_cores(ranks) for ranks in by_machine(facts))


def describe_environment(facts: Sequence[RankFacts]) -> dict[str, Any]:
    """The part of the facts that is saved beside the results."""
    ranks_on = Counter(rank.host for rank in facts)
    return {
        "versions": facts[0].versions,
        "settings": facts[0].settings,
        "hosts": [
            {
                "name": name,
                "ranks": ranks_on[name],
                "processor": rank.processor,
                "cores": len(rank.launcher_cores),
                "cores_per_rank": len(rank.cores),
                "memory_gib": round(rank.memory / 2**30),
                "kernel": rank.kernel,
            }
            for name, rank in {rank.host: rank for rank in facts}.items()
        ],
    }
