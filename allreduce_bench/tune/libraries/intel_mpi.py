"""Intel MPI, whose variables name a numbered preset for each range of sizes."""

import os
import re
import subprocess
from collections.abc import Mapping

from allreduce_bench.cases.collectives import COLLECTIVES
from allreduce_bench.errors import BadInput
from allreduce_bench.frameworks.mpi_library import find_program
from allreduce_bench.tune.choices import NO_LIMIT, Candidate, Plan, Range, overlay
from allreduce_bench.tune.libraries.base import ANY_COLLECTIVE, MPI_NAMES, Mpi, general
from allreduce_bench.units import KIB

_SURE_PRESETS = 4  # that every collective has
_PRESET = re.compile(r"(\d+)(?::(\d+)-(\d+))?")
_DEFAULT = "0"
# These are wrong for a non-commutative operation, or where ranks pass different datatypes.
_NEEDS_BUILTIN_OPS = {"reduce_scatter": (2,), "allgather": (5,), "gather": (4,)}
_NEVER = {"gather": (2,)}  # it crashes on legal calls even with one datatype on every rank


class IntelMpi(Mpi):
    name = "Intel"
    algorithm_variables = rf"I_MPI_ADJUST_{ANY_COLLECTIVE}"
    variables = rf"{algorithm_variables}|{Mpi.SHARED_VARIABLES}|I_MPI_SHM_CMA"

    def candidates(self, collective: str) -> list[Candidate]:
        if collective == "sendrecv":
            return []
        described = ""
        if program := find_program("impi_info"):
            command = [program, "-v", _variable(collective)]
            described = subprocess.run(command, capture_output=True, text=True).stdout
        found = re.search(r"range: *0-(\d+)", described)
        presets = range(1, 1 + (int(found[1]) if found else _SURE_PRESETS))
        unsafe = _NEEDS_BUILTIN_OPS.get(collective, ())
        return [
            Candidate(f"preset {preset}", (preset,), preset in unsafe)
            for preset in presets
            if preset not in _NEVER.get(collective, ())
        ]

    def inside_a_host(self) -> list[Candidate]:
        return [general("no single-copy mechanism", 4 * KIB, I_MPI_SHM_CMA=0)]

    def unsafe_variables(self, settings: Mapping[str, str]) -> list[str]:
        return [
            _variable(collective)
            for collective, unsafe in (*_NEEDS_BUILTIN_OPS.items(), *_NEVER.items())
            for rule in settings.get(_variable(collective), "").split(";")
            if (found := _PRESET.match(rule)) and int(found[1]) in unsafe
        ]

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
    return f"I_MPI_ADJUST_{MPI_NAMES[collective].upper()}"


def _present(name: str) -> list[tuple[int, int, str]]:
    parts = [_PRESET.fullmatch(part) for part in os.environ.get(name, "").split(";") if part]
    if not all(parts):
        raise BadInput(f"{name} has conditions that we cannot keep. Unset it, and tune again")
    return [(int(p[2] or 0), int(p[3] or NO_LIMIT), p[1]) for p in parts if p]
