"""Finding the launches that ended before they had measured all their cases."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from operator import attrgetter

from allreduce_bench.analysis import group_by
from allreduce_bench.analysis.naming import name_case
from allreduce_bench.analysis.series import CASE_FIELDS
from allreduce_bench.results.metadata import NO_ROWS, command_without_label
from allreduce_bench.results.reading import Results
from allreduce_bench.results.rows import (
    SESSION_SECONDS,
    BenchmarkRow,
    Row,
    parse_timestamp,
    unix_time,
)

_CASE_OF = {row_type: attrgetter("label", *names) for row_type, names in CASE_FIELDS.items()}


def incomplete_launches(results: Results, latest: Sequence[Row]) -> Iterator[tuple[str, bool]]:
    """Yield a message for each launch in `latest` with too few rows, and whether that is certain.

    It is certain if the launch's metadata planned more rows. Without metadata, a launch is
    suspect if another has the same cases in the same order, and then more.
    """
    judged = {row.run_id for row in latest} - _resumed_run_ids(results)
    benchmarks = (row for row in results.rows if isinstance(row, BenchmarkRow))
    launches = group_by(benchmarks, lambda row: row.run_id)
    case_ids: dict[object, int] = {}
    sequences = {}
    for run_id, rows in launches.items():
        ids = (case_ids.setdefault(_CASE_OF[type(row)](row), len(case_ids)) for row in rows)
        sequences[run_id] = tuple(dict.fromkeys(ids))
    # In sorted order, a prefix of other sequences comes just before one of them.
    prefixes = {a for a, b in pairwise(sorted(set(sequences.values()))) if b[: len(a)] == a}
    for run_id, rows in launches.items():
        if run_id not in judged or rows[-1].status == "wrong":
            continue
        planned = results.environments.get(run_id, {}).get("planned_rows")
        ending = f"launch {run_id} ends at {name_case(rows[-1])}"
        if isinstance(planned, int) and len(rows) < planned:
            yield f"{ending}, with {len(sequences[run_id])} of its {planned} rows", True
        elif planned is None and sequences[run_id] in prefixes:
            yield f"{ending}, where others go on: it may have crashed", False


def launches_without_rows(results: Results, latest: Sequence[Row]) -> Iterator[str]:
    """Yield a message for each launch that failed before its first row and was not run again."""
    last_rows, environments = {row.run_id: row for row in results.rows}, results.environments
    judged = [(last_rows[i], environments.get(i, {})) for i in {row.run_id for row in latest}]
    campaigns = {str(facts["campaign"]) for _, facts in judged if facts.get("campaign")}
    resumed = _resumed_run_ids(results)
    for run_id, failed in environments.items():
        began = parse_timestamp(failed.get("timestamp")) if failed.get(NO_ROWS) else None
        if not began or run_id in last_rows or run_id in resumed:
            continue
        # The command may have been corrected since, so the most similar ones count as retries.
        distances = [(_command_distance(facts, failed), row) for row, facts in judged]
        shortest = min((distance for distance, _ in distances), default=0)
        nearest = (row for distance, row in distances if distance == shortest)
        was_retried = any(_is_from_retry(row, failed, began.timestamp()) for row in nearest)
        if not was_retried or str(failed.get("campaign")) in campaigns:
            yield (
                f"launch {run_id} began at {began:%Y-%m-%d %H:%M} UTC and saved no row. "
                f"Run it again: {failed.get('command')}"
            )


def _resumed_run_ids(results: Results) -> set[str]:
    """Return the ids of the interrupted launches that a resumed command has run again."""
    return {str(facts.get("replaces")) for facts in results.environments.values()}


def _command_distance(a: Mapping[str, object], b: Mapping[str, object]) -> int:
    """Count the words that are in only one of two launches' commands."""
    first, second = (set(command_without_label(facts.get("command")).split()) for facts in (a, b))
    return len(first ^ second)


def _is_from_retry(row: Row, failed: Mapping[str, object], began: float) -> bool:
    """Return whether a row is later than a failed launch, and within a session has its label."""
    has_same_label = (getattr(row, "label", None) or "") == (failed.get("label") or "")
    is_later = unix_time(row) > began + (0 if has_same_label else SESSION_SECONDS)
    return is_later and failed[NO_ROWS] == row.SCHEMA
