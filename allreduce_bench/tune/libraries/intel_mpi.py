"""Intel MPI, whose variables name a numbered preset for each range of sizes."""

import os
import re
import subprocess
from collections.abc import Mapping
from itertools import pairwise

from allreduce_bench.cases.collectives import COLLECTIVES
from allreduce_bench.errors import BadInput
from allreduce_bench.frameworks.mpi_library import find_program
from allreduce_bench.tune.choices import NO_LIMIT, Candidate, RulesByCollective
from allreduce_bench.tune.libraries.base import ANY_COLLECTIVE, MPI_NAMES, Mpi, general_setting
from allreduce_bench.units import KIB

_MIN_PRESETS = 4  # Every collective has at least this many.
_PRESET = re.compile(r"(\d+)(?::(\d+)-(\d+))?")
_DEFAULT = "0"
# These are wrong for a non-commutative operation, or where ranks pass different datatypes.
_NEEDS_BUILTIN_OPS = {"reduce_scatter": (2,), "allgather": (5,), "gather": (4,)}
_NEVER_TRIED = {"gather": (2,)}  # It crashes on legal calls, even if all ranks pass one datatype.


class IntelMpi(Mpi):
    name = "Intel"
    algorithm_pattern = rf"I_MPI_ADJUST_{ANY_COLLECTIVE}"
    variable_pattern = rf"{algorithm_pattern}|{Mpi.COMMON_PATTERN}|I_MPI_SHM_CMA"

    def candidates(self, collective: str) -> list[Candidate]:
        if collective not in MPI_NAMES:
            return []
        described = ""
        if program := find_program("impi_info"):
            command = [program, "-v", _variable_for(collective)]
            described = subprocess.run(command, capture_output=True, text=True).stdout
        found = re.search(r"range: *0-(\d+)", described)
        presets = range(1, 1 + (int(found[1]) if found else _MIN_PRESETS))
        unsafe = _NEEDS_BUILTIN_OPS.get(collective, ())
        return [
            Candidate(f"preset {preset}", (preset,), preset in unsafe)
            for preset in presets
            if preset not in _NEVER_TRIED.get(collective, ())
        ]

    def shared_memory_candidates(self) -> list[Candidate]:
        return [general_setting("no single-copy mechanism", 4 * KIB, I_MPI_SHM_CMA=0)]

    def unsafe_variables(self, settings: Mapping[str, str]) -> list[str]:
        return [
            _variable_for(collective)
            for collective, unsafe in (*_NEEDS_BUILTIN_OPS.items(), *_NEVER_TRIED.items())
            for rule in settings.get(_variable_for(collective), "").split(";")
            if (found := _PRESET.match(rule)) and int(found[1]) in unsafe
        ]

    def chooses_by_size(self, collective: str) -> bool:
        return collective != "barrier"

    def ruled_sizes(self, collective: str) -> list[tuple[int, int]]:
        scale, present = self._size_scale(collective), _present_ranges(_variable_for(collective))
        return [(low * scale, high * scale) for low, high, preset in present if preset != _DEFAULT]

    def _size_scale(self, collective: str) -> int:
        """Return our size ÷ Intel's, which counts one rank's chunk if chunks are only moved."""
        record = COLLECTIVES[collective]
        return self.site.ranks if record.has_chunks and not record.reduces else 1

    def settings(self, rules: RulesByCollective) -> dict[str, str]:
        settings = {}
        for collective, own_rules in rules.items():
            name, scale = _variable_for(collective), self._size_scale(collective)
            chosen = [
                (low // scale, high if high == NO_LIMIT else high // scale, str(one.values[0]))
                for low, high, one in own_rules
            ]
            settings[name] = _format_ranges([*chosen, *_present_ranges(name)])
        return settings


def _variable_for(collective: str) -> str:
    return f"I_MPI_ADJUST_{MPI_NAMES[collective].upper()}"


def _format_ranges(ranges: list[tuple[int, int, str]]) -> str:
    """Return Intel MPI's text for ranges and their presets. Where two overlap, the first wins."""
    edges = {0, *(edge for low, high, _ in ranges for edge in (low, high + 1) if edge <= NO_LIMIT)}
    changes: list[tuple[int, str]] = []
    for edge in sorted(edges):
        preset = next((preset for low, high, preset in ranges if low <= edge <= high), _DEFAULT)
        if not changes or changes[-1][1] != preset:
            changes.append((edge, preset))
    bounded = [f"{preset}:{start}-{end - 1}" for (start, preset), (end, _) in pairwise(changes)]
    return ";".join([*bounded, changes[-1][1]])


def _present_ranges(name: str) -> list[tuple[int, int, str]]:
    """Return the lowest size, the highest size and the preset of each entry of this variable."""
    parts = [_PRESET.fullmatch(part) for part in os.environ.get(name, "").split(";") if part]
    if not all(parts):
        raise BadInput(f"{name} has conditions that tune cannot preserve. Unset it, and tune again")
    return [(int(p[2] or 0), int(p[3] or NO_LIMIT), p[1]) for p in parts if p]
