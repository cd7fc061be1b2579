"""The environment variables that matter: which are forwarded, compared and recorded."""

from collections.abc import Mapping
from dataclasses import dataclass
from hashlib import sha256
from os import fsencode


@dataclass(frozen=True)
class Family:
    """The variables whose names start with `prefix`. Lists hold what follows it."""

    prefix: str
    forwarded: bool = False  # to other hosts, when we start Open MPI
    compared: bool = False  # between ranks, by a digest
    recorded: str = ""  # only these have their values saved or shown
    per_rank: str = ""  # launchers give each rank or host its own value of names that start so
    is_whole_name: bool = False

    def has(self, name: str) -> bool:
        return name == self.prefix if self.is_whole_name else name.startswith(self.prefix)


FAMILIES = (
    Family(
        "NCCL_",
        forwarded=True,
        compared=True,
        recorded="ALGO PROTO DEBUG BUFFSIZE NET NET_GDR_LEVEL CROSS_NIC SOCKET_IFNAME IB_DISABLE "
        "IB_HCA IB_GID_INDEX P2P_DISABLE P2P_LEVEL SHM_DISABLE MIN_NCHANNELS MAX_NCHANNELS "
        "NVLS_ENABLE",
        per_rank="HOSTID",
    ),
    Family(
        "HOROVOD_",
        forwarded=True,
        compared=True,
        recorded="FUSION_THRESHOLD CYCLE_TIME CACHE_CAPACITY AUTOTUNE HIERARCHICAL_ALLREDUCE "
        "CPU_OPERATIONS CONTROLLER",
        per_rank="RANK LOCAL_ CROSS_ HOSTNAME",
    ),
    Family(
        "OMPI_MCA_",  # Open MPI forwards its own
        compared=True,
        recorded="pml btl mtl coll osc btl_tcp_if_include btl_tcp_if_exclude mpi_yield_when_idle "
        "coll_tuned_allreduce_algorithm hwloc_base_binding_policy",
        per_rank="orte_ ess pmix plm initial_wdir shmem_ mpi_oversubscribe mpi_yield_when_idle "
        "cpu_type",
    ),
    Family("UCX_", forwarded=True, recorded="TLS NET_DEVICES"),
    Family("FI_", forwarded=True, recorded="PROVIDER"),
    Family("MALLOC_", forwarded=True, recorded="TRIM_THRESHOLD_ MMAP_MAX_"),
    Family("OMP_", recorded="NUM_THREADS"),
    Family("TF_", forwarded=True),
    Family("MPI4PY_", forwarded=True),
    Family("PYTHONPATH", forwarded=True, is_whole_name=True),
    Family("PATH", forwarded=True, is_whole_name=True),
    Family("LD_LIBRARY_PATH", forwarded=True, is_whole_name=True),
)


def forwarded(environment: Mapping[str, str]) -> list[str]:
    return [name for name, family in _members(environment) if family.forwarded]


def recorded(environment: Mapping[str, str]) -> dict[str, str]:
    return {
        name: environment[name]
        for name, family in _members(environment)
        if name.removeprefix(family.prefix) in family.recorded.split()
    }


def digests(environment: Mapping[str, str]) -> dict[str, str]:
    """Enough to tell whether two ranks differ, without passing a secret around."""
    return {
        name: sha256(fsencode(environment[name])).hexdigest()[:16]
        for name, family in _members(environment)
        if family.compared
        and not name.removeprefix(family.prefix).startswith(tuple(family.per_rank.split()))
    }


def _members(environment: Mapping[str, str]) -> list[tuple[str, Family]]:
    return [(name, f) for name in sorted(environment) for f in FAMILIES if f.has(name)]
