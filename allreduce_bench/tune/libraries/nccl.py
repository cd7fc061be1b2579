"""NCCL, whose variables name one algorithm and one protocol for every size."""

import os
from itertools import product

from allreduce_bench.tune.choices import Candidate, Plan
from allreduce_bench.tune.libraries.base import Library

_ALGORITHMS = {
    "allreduce": ("ring", "tree", "nvls", "nvls_tree", "collnet_direct", "collnet_chain"),
    "allgather": ("ring", "pat", "nvls"),
    "reduce_scatter": ("ring", "pat", "nvls"),
    "broadcast": ("ring",),
    "reduce": ("ring",),
}
# Never LL128, which corrupts data where the platform lacks it.
_PROTOCOLS = ("simple", "ll")
_NAMES_COLLECTIVES_FROM = (2, 24)


class Nccl(Library):
    name = "NCCL"
    variables = r"NCCL_(ALGO|PROTO)"

    @property
    def _names_collectives(self) -> bool:
        return self.release >= _NAMES_COLLECTIVES_FROM

    def candidates(self, collective: str) -> list[Candidate]:
        if not (self._names_collectives or collective == "allreduce"):
            return []
        return [
            Candidate(f"{algorithm} {protocol}", (algorithm, protocol))
            for algorithm, protocol in product(_ALGORITHMS.get(collective, ()), _PROTOCOLS)
            if protocol == "simple" or algorithm in ("ring", "tree")
        ]

    def settings(self, plan: Plan) -> dict[str, str]:
        settings = {}
        for place, name in enumerate(("NCCL_ALGO", "NCCL_PROTO")):
            chosen = {c: str(span.candidate.values[place]) for c, (span,) in plan.items()}
            entries = [*chosen.values()]
            if self._names_collectives:
                entries = [os.environ.get(name, ""), *(f"{c}:{one}" for c, one in chosen.items())]
            settings[name] = ";".join(filter(None, entries)).replace("_", "")
        return settings

    def caveat(self) -> str:
        return "NCCL's part of tune has not been run on a GPU before release: trust only its proof"
