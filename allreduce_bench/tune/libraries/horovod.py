"""Horovod's fusion threshold and cycle time."""

from itertools import product

from allreduce_bench.tune.choices import Candidate, RulesByCollective
from allreduce_bench.tune.libraries.base import Library
from allreduce_bench.units import MIB, format_bytes

_THRESHOLDS = (128 * MIB, 16 * MIB, 2 * MIB, 512 * MIB)
_CYCLES_MS = (1, 0.1, 5)


class Horovod(Library):
    name = "Horovod"
    variable_pattern = r"HOROVOD_(FUSION_THRESHOLD|CYCLE_TIME)"
    caveat = (
        "Horovod was timed with no training beside it. Where its polling thread has no core of "
        "its own, also try: model-bench --backend horovod --vary HOROVOD_CYCLE_TIME=1,10,100"
    )

    def candidates(self, collective: str) -> list[Candidate]:
        return [
            Candidate(f"fusing {format_bytes(size)} every {cycle:g} ms", (size, cycle))
            for cycle, size in product(_CYCLES_MS, _THRESHOLDS)
        ]

    def settings(self, rules: RulesByCollective) -> dict[str, str]:
        ((rule,),) = rules.values()
        size, cycle = map(str, rule.candidate.values)
        return {"HOROVOD_FUSION_THRESHOLD": size, "HOROVOD_CYCLE_TIME": cycle}
