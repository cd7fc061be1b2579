"""Upgrading rows saved before there were `parameters`, `framework` and `precision` columns."""

from collections.abc import Mapping

from allreduce_bench.results.reading import Results
from allreduce_bench.results.rows import THIS_TOOL, CollectiveRow, TrainingRow, format_parameters


def recover_parameters(results: Results) -> None:
    """Fill in those columns from the others and the metadata, so unlike runs are not pooled."""
    recovered: dict[tuple[object, ...], str | None] = {}
    for row in results.rows:
        if not isinstance(row, CollectiveRow | TrainingRow):
            continue
        if isinstance(row, TrainingRow) and row.source == THIS_TOOL and not row.framework:
            row.framework, row.precision = "keras", "fp32"
        if row.parameters or row.source != THIS_TOOL:
            continue
        from_columns: dict[str, object] = {}
        if isinstance(row, CollectiveRow):
            from_columns["loop"] = row.loop
        elif row.hosts == 1 and "overlapped" in (row.note or ""):
            from_columns["overlap"] = "on"
        key = (row.run_id, *from_columns.values())
        if key not in recovered:
            environment = results.environments.get(row.run_id, {})
            recovered[key] = format_parameters(_parameters_in(environment) | from_columns)
        row.parameters = recovered[key]


def _parameters_in(environment: Mapping[str, object]) -> dict[str, object]:
    """Return the parameters that a run's saved environment records."""
    settings, versions = environment.get("settings"), environment.get("versions")
    found = dict(settings) if isinstance(settings, dict) else {}
    found["mpi"] = versions.get("mpi") if isinstance(versions, dict) else None
    found["thread_level"] = environment.get("thread_level")
    return found
