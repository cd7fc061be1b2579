"""MPICH, whose variables name one algorithm for every size."""

from allreduce_bench.tune.choices import Candidate, Plan
from allreduce_bench.tune.libraries.base import Library

MPI_NAMES = {"broadcast": "BCAST", "reduce_scatter": "REDUCE_SCATTER_BLOCK"}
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


class Mpich(Library):
    name = "MPICH"
    variables = r"MPIR_CVAR_\w+_(INTRA_ALGORITHM|DEVICE_COLLECTIVE)"

    def candidates(self, collective: str) -> list[Candidate]:
        return [Candidate(name, ()) for name in _ALGORITHMS.get(collective, "").split()]

    def settings(self, plan: Plan) -> dict[str, str]:
        settings = {}
        for collective, (span,) in plan.items():
            prefix = f"MPIR_CVAR_{MPI_NAMES.get(collective, collective.upper())}"
            settings[f"{prefix}_INTRA_ALGORITHM"] = span.candidate.name
            settings[f"{prefix}_DEVICE_COLLECTIVE"] = "0"  # or the device would choose instead
        return settings
