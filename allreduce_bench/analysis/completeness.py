"""Launches that ended before they had measured all their cases."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from operator import attrgetter
from typing import Any, NamedTuple

from allreduce_bench.analysis.gates import name_case
from allreduce_bench.analysis.series import CASE_FIELDS
from allreduce_bench.results.metadata import NO_ROWS, command_without_label
from allreduce_bench.results.rows import BenchmarkRow, Row
from allreduce_bench.results.timestamps import SESSION_SECONDS, by_time, when


class ShortLaunch(NamedTuple):
    run_id: str
    message: str
    is_certain: bool


def short_launches(
    rows: Sequence[Row], environments: Mapping[str, Mapping[str, Any]], latest: Sequence[Row]
) -> Iterator[ShortLaunch]:
    """Yield the launches among `latest` that have too few of `rows`.

    A launch's metadata says how many rows it planned. Without that, the others are a hint.
    """
    judged = {row.run_id for row in latest}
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
    made_up_for = _replaced_launches(environments)
    for run_id, sequence in sequences.items():
        if run_id not in judged or run_id in made_up_for or last[run_id].status == "wrong":
            continue
        planned = environments.get(run_id, {}).get("planned_rows")
        ending = f"launch {run_id} ends at {name_case(last[run_id])}"
        if isinstance(planned, int) and len(cases[run_id]) < planned:
            yield ShortLaunch(run_id, f"{ending}, with {len(sequence)} of its {planned} rows", True)
        elif planned is None and sequence in longer:
            yield ShortLaunch(run_id, f"{ending}, where others go on: it may have crashed", False)


def launches_without_rows(
    rows: Sequence[Row], environments: Mapping[str, Mapping[str, Any]], latest: Sequence[Row]
) -> Iterator[str]:
    """Yield a message for each launch that failed before its first row and is not made up for."""
    launches = {row.run_id: row for row in rows}
    judged = [(launches[i], environments.get(i, {})) for i in {row.run_id for row in latest}]
    campaigns = {str(facts["campaign"]) for _, facts in judged if facts.get("campaign")}
    made_up_for = _replaced_launches(environments)
    for run_id, failed in environments.items():
        began = when(failed.get("timestamp")) if failed.get(NO_ROWS) else None
        if not began or run_id in launches or run_id in made_up_for:
            continue
        # A command may have been corrected since, so the most similar one stands in for it.
        distances = [_words_apart(facts, failed) for _, facts in judged]
        least = min(distances, default=0)
        is_made_up_for = any(
            distance == least and _comes_after(row, failed, began.timestamp())
            for (row, _), distance in zip(judged, distances, strict=True)
        )
        if not is_made_up_for or str(failed.get("campaign")) in campaigns:
            yield (
                f"launch {run_id} began at {began:%Y-%m-%d %H:%M} UTC and saved no row. "
                f"Run it again: {failed.get('command')}"
            )


def _replaced_launches(environments: Mapping[str, Mapping[str, Any]]) -> set[str]:
    """Return the ids of the interrupted launches that a resumed command has made up for."""
    return {str(environment.get("replaces")) for environment in environments.values()}


def _words_apart(a: Mapping[str, Any], b: Mapping[str, Any]) -> int:
    """Count the words that are in only one of two launches' commands."""
    first, second = (set(command_without_label(facts.get("command")).split()) for facts in (a, b))
    return len(first ^ second)


def _comes_after(row: Row, failed: Mapping[str, Any], began: float) -> bool:
    """Return whether a row is from a later try. Within one session it needs the same label."""
    has_its_label = (getattr(row, "label", None) or "") == (failed.get("label") or "")
    is_later = by_time(row) > began + (0 if has_its_label else SESSION_SECONDS)
    return is_later and failed[NO_ROWS] == row.SCHEMA
