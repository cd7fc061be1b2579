"""NCCL's algorithm and protocol: in variables, or by size in the table of its example tuner."""

import os
import re
from itertools import product
from pathlib import Path

from allreduce_bench.text import read_text
from allreduce_bench.tune.choices import Candidate, Plan, Range
from allreduce_bench.tune.libraries.base import Library, Site
from allreduce_bench.units import MIB

_TABLE = "NCCL_TUNER_CONFIG_FILE"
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
    variables = r"NCCL_(ALGO|PROTO|TUNER_PLUGIN|TUNER_CONFIG_FILE)"

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self.reads_a_file = os.environ.get("NCCL_TUNER_PLUGIN", "none").lower() != "none"
        self._names_collectives = self.release >= _NAMES_COLLECTIVES_FROM

    def candidates(self, collective: str) -> list[Candidate]:
        if not (self.reads_a_file or self._names_collectives or collective == "allreduce"):
            return []
        return [
            Candidate(f"{algorithm} {protocol}", (algorithm, protocol))
            for algorithm, protocol in product(_ALGORITHMS.get(collective, ()), _PROTOCOLS)
            if protocol == "simple" or algorithm in ("ring", "tree")
        ]

    def chooses_by_size(self, collective: str) -> bool:
        return self.reads_a_file

    def ruled_sizes(self, collective: str) -> list[Range]:
        rule = rf"^ *{collective.replace('_', '')} *, *(\d+) *, *(\d+)"
        return [(int(a), int(b)) for a, b in re.findall(rule, _present_table(), re.MULTILINE)]

    def settings(self, plan: Plan) -> dict[str, str]:
        if self.reads_a_file:
            table = self._table(plan) + _present_table()  # the first match counts
            return {_TABLE: str(self.site.write_file("nccl-tuner.csv", table))}
        settings = {}
        for place, name in enumerate(("NCCL_ALGO", "NCCL_PROTO")):
            chosen = {c: str(span.candidate.values[place]) for c, (span,) in plan.items()}
            entries = [*chosen.values()]
            if self._names_collectives:
                entries = [os.environ.get(name, ""), *(f"{c}:{one}" for c, one in chosen.items())]
            settings[name] = ";".join(filter(None, entries)).replace("_", "")
        return settings

    def caveat(self, plan: Plan) -> str:
        return "NCCL's part of tune has not been run on a GPU before release: trust only its proof"

    def unproved_files(self, by_size: Plan) -> dict[str, str]:
        if self.reads_a_file or not any(by_size.values()):
            return {}
        advice = (
            "# Not proved, and not named in env.sh. To use it, put NCCL's example tuner in\n"
            "# NCCL_TUNER_PLUGIN and tune again.\n"
        )
        return {"nccl-tuner-unproved.csv": advice + self._table(by_size)}

    def _table(self, plan: Plan) -> str:
        header = "# collective_type,min_bytes,max_bytes,algorithm,protocol,channels,nNodes,nRanks\n"
        place = f"-1,{self.site.hosts},{self.site.ranks}"
        return header + "".join(
            f"{collective.replace('_', '')},{least},{most},{','.join(map(str, c.values))},{place}\n"
            for collective, spans in plan.items()
            for least, most, c in spans
        )


def _present_table() -> str:
    path = Path(os.environ.get(_TABLE, ""))
    return read_text(path, MIB) if path.is_file() else ""
