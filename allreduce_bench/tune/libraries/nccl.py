"""NCCL, whose variables name one algorithm and one protocol for every size."""

import os
from itertools import product

from allreduce_bench.tune.choices import Candidate, RulesByCollective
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
_PER_COLLECTIVE_SINCE = (2, 24)  # From this release on, a variable's entry may name its collective.


class Nccl(Library):
    name = "NCCL"
    variable_pattern = r"NCCL_(ALGO|PROTO)"
    caveat = "Tuning NCCL was not tested on a GPU before this release, so trust only its proof"

    def candidates(self, collective: str) -> list[Candidate]:
        if self.release < _PER_COLLECTIVE_SINCE and collective != "allreduce":
            return []
        return [
            Candidate(f"{algorithm} {protocol}", (algorithm, protocol))
            for algorithm, protocol in product(_ALGORITHMS.get(collective, ()), _PROTOCOLS)
            if protocol == "simple" or algorithm in ("ring", "tree")
        ]

    def settings(self, rules: RulesByCollective) -> dict[str, str]:
        settings = {}
        for index, name in enumerate(("NCCL_ALGO", "NCCL_PROTO")):
            chosen = {c: str(rule.candidate.values[index]) for c, (rule,) in rules.items()}
            entries = [*chosen.values()]
            if self.release >= _PER_COLLECTIVE_SINCE:
                entries = [os.environ.get(name, ""), *(f"{c}:{one}" for c, one in chosen.items())]
            settings[name] = ";".join(filter(None, entries)).replace("_", "")
        return settings
