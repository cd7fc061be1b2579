"""What each run ran on: one JSON object per line in `FILE.meta.jsonl`, keyed by `run_id`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from allreduce_bench.results.files import append_text
from allreduce_bench.text import read_text


def metadata_path(csv_path: Path) -> Path:
    return csv_path.with_name(csv_path.name + ".meta.jsonl")


def append_metadata(csv_path: Path, run_id: str, facts: Mapping[str, Any]) -> None:
    append_text(metadata_path(csv_path), json.dumps({"run_id": run_id, **facts}) + "\n")


def read_metadata(csv_path: Path, warnings: list[str]) -> dict[str, dict[str, Any]]:
    """The environments by run id. Results are usable without them, so faults only warn."""
    path = metadata_path(csv_path)
    environments = {}
    lines = read_text(path).split("\n") if path.is_file() else []
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                environment = json.loads(line)
                environments[str(environment.pop("run_id"))] = environment
        except (ValueError, KeyError, TypeError, AttributeError):
            warnings.append(f"{path}, line {number}: skipped, as it is cut short or not ours")
    return environments
