"""Launches that ended before they had measured all their cases."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from operator import attrgetter
from typing import Any, NamedTuple

from allreduce_bench.analysis.gates import name_case
from allreduce_bench.analysis.series import CASE_FIELDS
from allreduce_bench.results.rows import BenchmarkRow, Row


class ShortLaunch(NamedTuple):
    run_id: str
    message: str
    is_certain: bool


def short_launches(
    rows: Sequence[Row], environments: Mapping[str, Mapping[str, Any]]
) -> Iterator[ShortLaunch]:
    """A launch's metadata says how many rows it planned. Without that, the others are a hint."""
    numbers: dict[object, int] = {}
    cases: dict[str, list[int]] = {}
    last: dict[str, BenchmarkRow] = {}
    getters = {kind: attrgetter("label", *names) for kind, names in CASE_FIELDS.items()}
    for row in rows:
        if isinstance(row, BenchmarkRow):
            number = numbers.setdefault(getters[type(row)](row), len(numbers))
            cases.setdefault(row.run_id, []).append(number)
            last[row.run_id] = row
    sequences = {run_id: tuple(dict.fromkeys(found)) for run_id, found in cases.items()}
    # In sorted order, a sequence that begins another comes just before one that it begins.
    longer = {a: b for a, b in pairwise(sorted(set(sequences.values()))) if b[: len(a)] == a}
    made_up_for = {str(environment.get("replaces")) for environment in environments.values()}
    for run_id, sequence in sequences.items():
        if run_id in made_up_for or last[run_id].status == "wrong":
            continue
        planned = environments.get(run_id, {}).get("planned_rows")
        ending = f"launch {run_id} ends at {name_case(last[run_id])}"
        if isinstance(planned, int) and len(cases[run_id]) < planned:
            yield ShortLaunch(run_id, f"{ending}, with {len(sequence)} of its {planned} rows", True)
        elif planned is None and sequence in longer:
            yield ShortLaunch(run_id, f"{ending}, where others go on: it may have crashed", False)
