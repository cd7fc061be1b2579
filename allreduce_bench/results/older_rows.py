"""Rows saved before there were `parameters`, `framework` and `precision` columns."""

from collections.abc import Mapping
from typing import Any

from allreduce_bench.results.parameters import format_parameters
from allreduce_bench.results.reading import Results
from allreduce_bench.results.rows import THIS_TOOL, CollectiveRow, TrainingRow


def recover_parameters(results: Results) -> None:
    """Fill in what their other columns and their metadata tell, so that these part them too."""
    recovered: dict[tuple[object, ...], str | None] = {}
    for row in results.rows:
        if not isinstance(row, CollectiveRow | TrainingRow):
            continue
        if isinstance(row, TrainingRow) and row.source == THIS_TOOL and not row.framework:
            row.framework, row.precision = "keras", "fp32"
        if row.parameters or row.source != THIS_TOOL:
            continue
        own: dict[str, object] = {}
        if isinstance(row, CollectiveRow):
            own["loop"] = row.loop
        elif row.hosts == 1 and "overlapped" in (row.note or ""):
            own["overlap"] = "on"
        key = (row.run_id, *own.values())
        if key not in recovered:
            recovered[key] = format_parameters(
                _saved(results.environments.get(row.run_id, {})) | own
            )
        row.parameters = recovered[key]


def _saved(environment: Mapping[str, Any]) -> dict[str, object]:
    settings, versions = environment.get("settings"), environment.get("versions")
    found = dict(settings) if isinstance(settings, dict) else {}
    found["mpi"] = versions.get("mpi") if isinstance(versions, dict) else None
    found["thread_level"] = environment.get("thread_level")
    return found
