"""Saved environments as flat facts, and the differences between two sets of them."""

from collections.abc import Iterator
from typing import Any

from allreduce_bench.results.parameters import parse_parameters
from allreduce_bench.results.reading import Results
from allreduce_bench.results.rows import BenchmarkRow

# The parameters that the metadata lacks.
_ASKED_BY_FLAGS = ("rotate", "split", "overlap", "fusion_size", "cprofile")
_OF_ONE_LAUNCH = (
    "timestamp",
    "hosts.ranks",
    "planned_rows",
    "replaces",
    "campaign",
    "command",
    "memory_gb_s",
    "link_",
    "found_faults",
)


def facts_of(results: Results) -> dict[str, str]:
    """Each fact with every value that it took in these runs."""
    values: dict[str, set[str]] = {}
    run_ids = {row.run_id for row in results.rows}
    for run_id, environment in results.environments.items():
        for name, value in _flatten("", environment) if run_id in run_ids else ():
            if not name.startswith(_OF_ONE_LAUNCH):
                values.setdefault(name, set()).add(value)
    for row in results.rows:
        if isinstance(row, BenchmarkRow):
            values.setdefault("source", set()).add(row.source)
            for name, value in parse_parameters(getattr(row, "parameters", None)).items():
                if name in _ASKED_BY_FLAGS:
                    values.setdefault(name, set()).add(value)
            if row.oversubscribed is not None:
                values.setdefault("oversubscribed", set()).add(str(row.oversubscribed).lower())
    return {name: ", ".join(sorted(seen)) for name, seen in sorted(values.items())}


def differences(old: Results, new: Results) -> list[str]:
    before, after = facts_of(old), facts_of(new)
    names = before.keys() | after.keys()
    lines = []
    if not (old.environments and new.environments):
        lines.append("not all is known: a side has no .meta.jsonl file beside its CSV")
        names &= (before.keys() & after.keys()) | set(_ASKED_BY_FLAGS)
    return lines + [
        f"{name}: {before.get(name, 'unset')} -> {after.get(name, 'unset')}"
        for name in sorted(names)
        if before.get(name) != after.get(name)
    ]


def _flatten(name: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _flatten(f"{name}.{key}" if name else key, inner)
    elif isinstance(value, list):
        for inner in value:
            yield from _flatten(name, inner)
    elif value is not None:
        yield name, str(value)
