"""Open MPI's `tuned` collectives, which read rules by communicator size and message size."""

import os
import re
import subprocess
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import cast

from allreduce_bench.errors import BadInput
from allreduce_bench.frameworks.mpi_library import find_program
from allreduce_bench.text import read_text
from allreduce_bench.tune.choices import NO_LIMIT, Candidate, Plan, Range, overlay
from allreduce_bench.tune.libraries.base import Library, Site
from allreduce_bench.units import KIB, MIB, format_bytes

Rule = tuple[int, int, int]  # the algorithm, of which 0 is the default; its fan-out; its segment
Rules = dict[int, dict[int, dict[int, Rule]]]  # by collective, least ranks and least bytes

_SWITCH, _FILE = "coll_tuned_use_dynamic_rules", "coll_tuned_dynamic_rules_filename"
_DEFAULT: dict[int, Rule] = {0: (0, 0, 0)}
_SEGMENT = 128 * KIB
_TREES = [("pipeline", 3, 0, _SEGMENT), ("chain", 2, 4, _SEGMENT)]
# Each collective's number, and its algorithms.
_COLLECTIVES: dict[str, tuple[int, list[tuple[str, int, int, int]]]] = {
    "allreduce": (
        2,
        [
            *(("ring", 4, 0, 0), ("segmented ring", 5, 0, MIB), ("rabenseifner", 6, 0, 0)),
            *(("recursive doubling", 3, 0, 0), ("reduce and broadcast", 2, 0, 0)),
            ("linear", 1, 0, 0),
        ],
    ),
    "broadcast": (
        7,
        [
            *(*_TREES, ("scatter and ring", 9, 0, 0), ("scatter and allgather", 8, 0, 0)),
            *(("split binary tree", 4, 0, _SEGMENT), ("binary tree", 5, 0, _SEGMENT)),
            *(("binomial", 6, 0, 0), ("k-nomial", 7, 0, 0), ("linear", 1, 0, 0)),
        ],
    ),
    "reduce": (
        11,
        [
            *(*_TREES, ("rabenseifner", 7, 0, 0), ("binary tree", 4, 0, _SEGMENT)),
            *(("binomial", 5, 0, 0), ("linear", 1, 0, 0)),
        ],
    ),
    "allgather": (
        0,
        [
            *(("ring", 4, 0, 0), ("neighbor exchange", 5, 0, 0), ("bruck", 2, 0, 0)),
            *(("recursive doubling", 3, 0, 0), ("linear", 1, 0, 0)),
        ],
    ),
    "reduce_scatter": (
        13,
        [
            *(("recursive halving", 3, 0, 0), ("butterfly", 4, 0, 0)),
            *(("recursive doubling", 2, 0, 0), ("linear", 1, 0, 0)),
        ],
    ),
    "alltoall": (
        3,
        [("pairwise", 2, 0, 0), ("linear", 1, 0, 0), ("bruck", 3, 0, 0), ("linear sync", 4, 0, 0)],
    ),
    "gather": (9, [("linear", 1, 0, 0), ("binomial", 2, 0, 0), ("linear sync", 3, 0, 0)]),
    "scatter": (15, [("linear", 1, 0, 0), ("binomial", 2, 0, 0), ("non-blocking", 3, 0, 0)]),
    "barrier": (
        6,
        [
            *(("recursive doubling", 3, 0, 0), ("bruck", 4, 0, 0), ("tree", 6, 0, 0)),
            *(("linear", 1, 0, 0), ("double ring", 2, 0, 0)),
        ],
    ),
}


class OpenMpi(Library):
    name = "Open MPI"
    variables = r"OMPI_MCA_coll_(tuned_\w+|han_priority)"
    reads_a_file = True

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        values = _parameters()
        _require_tuned(values["coll"])
        path = Path(values[_FILE])
        has_rules = values[_SWITCH] in ("1", "true") and path.is_file()
        self._present = parse_rules(path) if has_rules else {}

    def candidates(self, collective: str) -> list[Candidate]:
        return [
            Candidate(f"{name} by {format_bytes(rule[2])}" if rule[2] else name, tuple(rule))
            for name, *rule in _COLLECTIVES.get(collective, (0, []))[1]
        ]

    def chooses_by_size(self, collective: str) -> bool:
        """For a gather or a scatter, Open MPI 4 looks up a size that leaves out the count."""
        return collective not in ("gather", "scatter", "barrier")

    def ruled_sizes(self, collective: str) -> list[Range]:
        by_ranks = self._present.get(_COLLECTIVES[collective][0]) or {1: _DEFAULT}
        rules = _in_force(by_ranks, self.site.ranks)
        spans = pairwise([*sorted(rules), NO_LIMIT + 1])
        return [(least, above - 1) for least, above in spans if rules[least][0]]

    def settings(self, plan: Plan) -> dict[str, str]:
        rules, ranks = dict(self._present), self.site.ranks
        for collective, spans in plan.items():
            number = _COLLECTIVES[collective][0]
            old = rules.get(number) or {1: _DEFAULT}
            # A communicator of another size was not measured, so it keeps what it had.
            new = old | {size: _in_force(old, size) for size in (1, ranks + 1)}
            chosen = [(least, most, cast(Rule, c.values)) for least, most, c in spans]
            rules[number] = new | {ranks: dict(overlay(_DEFAULT | _in_force(old, ranks), chosen))}
        path = self.site.write_file("openmpi.rules", "".join(f"{line}\n" for line in _lines(rules)))
        settings = {f"OMPI_MCA_{_SWITCH}": "1", f"OMPI_MCA_{_FILE}": str(path)}
        if self.release >= (5, 0) and self.site.hosts > 1:
            settings["OMPI_MCA_coll_han_priority"] = "0"  # or it would outrank the rules
        return settings

    def caveat(self, plan: Plan) -> str | None:
        kept = (name for name, (number, _) in _COLLECTIVES.items() if number in self._present)
        if not any("reduce" in collective for collective in (*plan, *kept)):
            return None
        return (
            "Not for a program that reduces with a non-commutative operation of its own "
            "(MPI_Op_create): Open MPI applies these rules to it too, and its results are WRONG"
        )


def _in_force(by_ranks: dict[int, dict[int, Rule]], ranks: int) -> dict[int, Rule]:
    return by_ranks[max((size for size in by_ranks if size <= ranks), default=min(by_ranks))]


def _lines(rules: Rules) -> Iterator[str]:
    names = {number: name for name, (number, _) in _COLLECTIVES.items()}
    yield f"{len(rules)} # collectives"
    for number, by_ranks in sorted(rules.items()):
        yield f"{number} # {names.get(number, 'a collective')}"
        yield f"{len(by_ranks)} # communicator sizes"
        for ranks, by_bytes in sorted(by_ranks.items()):
            yield f"{ranks} # ranks or more"
            yield f"{len(by_bytes)} # rules: least bytes, algorithm (0: default), fan-out, segment"
            yield from (" ".join(map(str, (size, *rule))) for size, rule in by_bytes.items())


def parse_rules(path: Path) -> Rules:
    numbers = map(int, re.sub("#.*", "", read_text(path, MIB)).split())
    rules: Rules = {}
    try:
        for _ in range(next(numbers)):
            by_ranks = rules[next(numbers)] = {}
            for _ in range(next(numbers)):
                by_bytes = by_ranks[next(numbers)] = {}
                for _ in range(next(numbers)):
                    size = next(numbers)
                    by_bytes[size] = (next(numbers), next(numbers), next(numbers))
    except (StopIteration, ValueError):
        raise BadInput(
            f"Open MPI is told to read rules from {path}, which is not a whole file of numbers. "
            f"Correct it, or unset OMPI_MCA_{_FILE}"
        ) from None
    return rules


def _parameters() -> dict[str, str]:
    """Those that decide which rules are read, from the environment or Open MPI's own files."""
    values = {name: os.environ.get(f"OMPI_MCA_{name}", "") for name in ("coll", _SWITCH, _FILE)}
    if program := find_program("ompi_info"):
        command = [program, "--param", "coll", "all", "--level", "9", "--parsable"]
        listed = subprocess.run(command, capture_output=True, text=True).stdout
        pattern = rf':param:({"|".join(values)}):value:"?(.*?)"?$'
        values |= re.findall(pattern, listed, re.MULTILINE)
    return values


def _require_tuned(components: str) -> None:
    if components and ("tuned" in components) == components.startswith("^"):
        raise BadInput(
            "Open MPI's `tuned` collectives, which alone read rules, are off. Allow "
            "them in OMPI_MCA_coll or Open MPI's parameter files"
        )
