"""Summarizing the metadata saved with launches, and listing what differs between two sets."""

from collections.abc import Iterator

from allreduce_bench.analysis.series import parameters_of
from allreduce_bench.results.reading import Results
from allreduce_bench.results.rows import BenchmarkRow

# The rows have these and the metadata does not.
_ROW_PARAMETERS = (
    *("rotate", "split", "calls", "graph", "register", "network", "transport"),
    *("overlap", "fusion_size", "cprofile"),
)
# Keys that start with one of these describe a launch, not its environment.
_PER_LAUNCH_KEYS = (
    *(
        "timestamp",
        "hosts.ranks",
        "hosts.hostname",
        "planned_rows",
        "replaces",
        "campaign",
        "command",
    ),
    *("memory_gb_s", "link_", "found_faults", "join_ms"),
)


def environment_summary(results: Results) -> dict[str, str]:
    """Return each fact about the environment, with every value that it had in these launches."""
    values: dict[str, set[str]] = {}
    for name, value in _environment_facts(results):
        values.setdefault(name, set()).add(value)
    return {name: ", ".join(sorted(seen)) for name, seen in sorted(values.items())}


def environment_differences(old: Results, new: Results) -> list[str]:
    """Return a line of the form "name: old -> new" for each fact that changed."""
    before, after = environment_summary(old), environment_summary(new)
    names = before.keys() | after.keys()
    lines = []
    if not (old.environments and new.environments):
        lines.append("not all is known: one side has no .meta.jsonl file beside its CSV")
        names &= (before.keys() & after.keys()) | set(_ROW_PARAMETERS)
    return lines + [
        f"{name}: {before.get(name, 'unset')} -> {after.get(name, 'unset')}"
        for name in sorted(names)
        if before.get(name) != after.get(name)
    ]


def _environment_facts(results: Results) -> Iterator[tuple[str, str]]:
    """Yield names and values, from the rows and from the metadata of their launches."""
    for run_id in {row.run_id for row in results.rows}:
        facts = _flatten("", results.environments.get(run_id))
        yield from (fact for fact in facts if not fact[0].startswith(_PER_LAUNCH_KEYS))
    for row in results.rows:
        if isinstance(row, BenchmarkRow):
            yield "source", row.source
            yield from (fact for fact in parameters_of(row).items() if fact[0] in _ROW_PARAMETERS)
            if row.oversubscribed is not None:
                yield "oversubscribed", str(row.oversubscribed).lower()


def _flatten(name: str, value: object) -> Iterator[tuple[str, str]]:
    """Yield the dotted path and the text of each scalar in a JSON value."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _flatten(f"{name}.{key}" if name else key, inner)
    elif isinstance(value, list):
        for inner in value:
            yield from _flatten(name, inner)
    elif value is not None:
        yield name, str(value)
