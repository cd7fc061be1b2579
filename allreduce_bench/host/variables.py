"""Which environment variables are forwarded to other hosts, compared between ranks and saved."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from allreduce_bench.host.redaction import redact_value

# Credentials change without changing the speed, so not even their digests are recorded.
_CREDENTIAL = re.compile(
    r"(?<!P)KEY|TOKEN|SECRET|PASS(?!IVE)|CREDENTIAL|AUTH|COOKIE", re.IGNORECASE
)
VARIED = "ALLREDUCE_BENCH_VARIED"  # lists the variables that --vary has set, of any family
HOST_NAMES = "ALLREDUCE_BENCH_HOST_NAMES"  # tells the ranks what the user calls their hosts
TOPOLOGY = "ALLREDUCE_BENCH_TOPOLOGY"  # passes the switches on to rank 0, which may lack the file
_LOG_FILES = ("DEBUG_FILE", "DUMP_FILE", "LOG_FILE")


@dataclass(frozen=True)
class Family:
    """The variables whose names start with `prefix`.

    `per_launch` and `per_host` are space-separated subprefixes, which follow `prefix` in a name.
    """

    prefix: str
    forwarded: bool = True  # to other hosts, when we start Open MPI
    compared: bool = True  # between ranks
    recorded: bool = True  # it can change the speed, so its value is saved
    per_launch: str = ""  # a launcher's bookkeeping, which is neither compared nor recorded
    per_host: str = ""  # these may legitimately differ between hosts
    is_whole_name: bool = False

    def includes(self, name: str) -> bool:
        return name == self.prefix if self.is_whole_name else name.startswith(self.prefix)

    def has_subprefix(self, name: str, subprefixes: str) -> bool:
        return name.removeprefix(self.prefix).startswith(tuple(subprefixes.split()))


_only_forwarded = partial(Family, compared=False, recorded=False)
FAMILIES = (
    Family("NCCL_", per_launch="HOSTID COMM_ID TESTS_SPLIT", per_host="IB_HCA SOCKET_IFNAME"),
    Family("HOROVOD_", per_launch="RANK SIZE LOCAL_ CROSS_ HOSTNAME GLOO_RENDEZVOUS_"),
    Family(
        "OMPI_MCA_",
        forwarded=False,  # Open MPI forwards its own
        per_launch="orte_ ess pmix plm ras routed initial_wdir shmem_ mpi_oversubscribe cpu_type "
        "num_procs rmaps_base_oversubscribe mca_base_env_list",
        per_host="mpi_yield_when_idle btl_tcp_if_ btl_openib_if_include",
    ),
    Family(
        "I_MPI_",
        per_launch="MPIRUN ROOT CMD HYDRA_ INFO_ INTERNAL_ PIN_INFO PIN_MAPPING RETURN_WIN_",
        per_host="THREAD_YIELD SPIN_COUNT",
    ),
    Family("MPICH_", per_launch="INTERFACE_HOSTNAME"),
    Family(
        "MPIR_CVAR_",
        per_launch="CH3_INTERFACE_HOSTNAME",
        per_host="ENABLE_HEAVY_YIELD CH4_PROGRESS_THROTTLE",
    ),
    Family("FI_", per_host="TCP_IFACE VERBS_IFACE"),
    Family("CUDA_", per_host="VISIBLE_DEVICES"),
    Family("UCX_", per_host="NET_DEVICES"),
    Family("GLOO_", per_host="SOCKET_IFNAME"),
    *map(Family, ("UCC_", "HCOLL_", "SHARP_", "OFI_NCCL_", "RCCL_", "PSM2_", "PSM3_")),
    *map(Family, ("TORCH_NCCL_", "TORCH_GLOO_", "TORCH_DISTRIBUTED_", "PYTORCH_CUDA_")),
    *map(Family, ("TF_ENABLE_", "TF_GPU_", "TF_XLA_", "XLA_FLAGS", "KERAS_")),
    *map(Family, ("OMP_", "MALLOC_", "LD_PRELOAD", "OPAL_PREFIX")),
    _only_forwarded("TF_"),  # Terraform keeps its secrets under it too
    *map(_only_forwarded, ("MPI4PY_", "HF_HOME", "HF_ENDPOINT", "HF_HUB_")),
    *map(partial(_only_forwarded, is_whole_name=True), ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH")),
)


def forwarded(environment: Mapping[str, str]) -> list[str]:
    """Return the names of the variables that mpirun must pass to other hosts."""
    names = {name for name, family in _with_families(environment) if family.forwarded}
    names |= {name for name in _varied_names(environment) if not name.startswith("OMPI_MCA_")}
    return sorted(names | ({VARIED, HOST_NAMES, TOPOLOGY} & set(environment)))


def recorded(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the settings to save. A value that may be a secret is replaced by a digest."""
    names = [
        name
        for name, family in _with_families(environment)
        if family.recorded
        and not family.has_subprefix(name, family.per_launch)
        and not name.endswith(_LOG_FILES)
        and not _CREDENTIAL.search(name)
    ]
    names = _varied_names(environment) + names
    return {name: redact_value(name, environment[name]) for name in names}


def compared(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the settings that all ranks should share, with digests as in `recorded`."""
    return {
        name: redact_value(name, environment[name])
        for name, family in _with_families(environment)
        if family.compared
        and not family.has_subprefix(name, f"{family.per_launch} {family.per_host}")
    }


def _varied_names(environment: Mapping[str, str]) -> list[str]:
    return [name for name in environment.get(VARIED, "").split() if name in environment]


def _with_families(environment: Mapping[str, str]) -> list[tuple[str, Family]]:
    """Pair each variable's name with every family that includes it."""
    return [(name, f) for name in sorted(environment) for f in FAMILIES if f.includes(name)]
