"""MPICH, whose variables name one algorithm for every size."""

from allreduce_bench.tune.choices import Candidate, RulesByCollective
from allreduce_bench.tune.libraries.base import ANY_COLLECTIVE, MPI_NAMES, Mpi, general_setting
from allreduce_bench.units import KIB

_ALGORITHMS = {
    "allreduce": "ring reduce_scatter_allgather recursive_doubling recexch smp "
    "k_reduce_scatter_allgather recursive_multiplying tree",
    "broadcast": "scatter_ring_allgather scatter_recursive_doubling_allgather pipelined_tree "
    "binomial smp tree",
    "reduce": "reduce_scatter_gather binomial smp",
    "allgather": "ring recursive_doubling brucks recexch_doubling recexch_halving k_brucks",
    "reduce_scatter": "pairwise recursive_halving recursive_doubling",
    "alltoall": "pairwise scattered brucks k_brucks",
    "gather": "binomial nb",
    "scatter": "binomial nb",
    "barrier": "k_dissemination recexch smp",
}
# These are wrong where ranks pass different datatypes.
_NEEDS_BUILTIN_OPS = {
    "allgather": ("recexch_doubling", "recexch_halving"),
    "alltoall": ("k_brucks",),
}


class Mpich(Mpi):
    name = "MPICH"
    algorithm_pattern = rf"MPIR_CVAR_{ANY_COLLECTIVE}_INTRA_ALGORITHM"
    variable_pattern = (
        rf"{algorithm_pattern}|{Mpi.COMMON_PATTERN}|MPIR_CVAR_({ANY_COLLECTIVE}"
        r"_DEVICE_COLLECTIVE|CH4_(CMA_ENABLE|SHM_POSIX_IQUEUE_CELL_SIZE|PACK_BUFFER_SIZE))"
    )

    def candidates(self, collective: str) -> list[Candidate]:
        unsafe = _NEEDS_BUILTIN_OPS.get(collective, ())
        names = _ALGORITHMS.get(collective, "").split()
        return [Candidate(name, (), name in unsafe) for name in names]

    def shared_memory_candidates(self) -> list[Candidate]:
        # MPICH requires that its packing buffer can hold a cell.
        names = ("SHM_POSIX_IQUEUE_CELL_SIZE", "PACK_BUFFER_SIZE")
        cells = {f"MPIR_CVAR_CH4_{name}": 64 * KIB for name in names}
        return [
            general_setting("shared-memory cells of 64 KiB", 4 * KIB, **cells),
            general_setting("no single-copy mechanism", 4 * KIB, MPIR_CVAR_CH4_CMA_ENABLE=0),
        ]

    def settings(self, rules: RulesByCollective) -> dict[str, str]:
        settings = {}
        for collective, (rule,) in rules.items():
            prefix = f"MPIR_CVAR_{MPI_NAMES[collective].upper()}"
            settings[f"{prefix}_INTRA_ALGORITHM"] = rule.candidate.name
            settings[f"{prefix}_DEVICE_COLLECTIVE"] = "0"  # or the device would choose instead
        return settings
