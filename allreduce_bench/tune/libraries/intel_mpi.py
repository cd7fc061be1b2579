"""Intel MPI, whose variables name a numbered preset for each range of sizes."""

import os
import re
import subprocess

from allreduce_bench.cases.collectives import COLLECTIVES
from allreduce_bench.errors import BadInput
from allreduce_bench.frameworks.mpi_library import find_program
from allreduce_bench.tune.choices import NO_LIMIT, Candidate, Plan, Range, overlay
from allreduce_bench.tune.libraries.base import Library
from allreduce_bench.tune.libraries.mpich import MPI_NAMES

_SURE_PRESETS = 4  # that every collective has
_PRESET = re.compile(r"(\d+)(?::(\d+)-(\d+))?")
_DEFAULT = "0"


class IntelMpi(Library):
    name = "Intel"
    variables = r"I_MPI_ADJUST_\w+"

    def candidates(self, collective: str) -> list[Candidate]:
        if collective == "sendrecv":
            return []
        described = ""
        if program := find_program("impi_info"):
            command = [program, "-v", _variable(collective)]
            described = subprocess.run(command, capture_output=True, text=True).stdout
        found = re.search(r"range: *0-(\d+)", described)
        presets = range(1, 1 + (int(found[1]) if found else _SURE_PRESETS))
        return [Candidate(f"preset {preset}", (preset,)) for preset in presets]

    def chooses_by_size(self, collective: str) -> bool:
        return collective != "barrier"

    def ruled_sizes(self, collective: str) -> list[Range]:
        parts, rules = self._parts(collective), _present(_variable(collective))
        return [(least * parts, most * parts) for least, most, one in rules if one != _DEFAULT]

    def _parts(self, collective: str) -> int:
        """Of what is only moved in chunks, Intel's size is one chunk's."""
        record = COLLECTIVES[collective]
        return self.site.ranks if record.has_chunks and not record.reduces else 1

    def settings(self, plan: Plan) -> dict[str, str]:
        settings = {}
        for collective, spans in plan.items():
            name, parts = _variable(collective), self._parts(collective)
            chosen = [
                (least // parts, most if most == NO_LIMIT else most // parts, str(c.values[0]))
                for least, most, c in spans
            ]
            steps = list(overlay(dict(overlay({0: _DEFAULT}, _present(name))), chosen))
            ends = [start - 1 for start, _ in steps[1:]]
            ranges = [
                f"{preset}:{start}-{end}" for (start, preset), end in zip(steps, ends, strict=False)
            ]
            settings[name] = ";".join([*ranges, steps[-1][1]])
        return settings


def _variable(collective: str) -> str:
    return f"I_MPI_ADJUST_{MPI_NAMES.get(collective, collective.upper())}"


def _present(name: str) -> list[tuple[int, int, str]]:
    parts = [_PRESET.fullmatch(part) for part in os.environ.get(name, "").split(";") if part]
    if not all(parts):
        raise BadInput(f"{name} has conditions that we cannot keep. Unset it, and tune again")
    return [(int(p[2] or 0), int(p[3] or NO_LIMIT), p[1]) for p in parts if p]
