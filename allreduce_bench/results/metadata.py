"""What each run ran on: one JSON object per line in `FILE.meta.jsonl`, keyed by `run_id`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from allreduce_bench.results.writing import append_text


def metadata_path(csv_path: Path) -> Path:
    return csv_path.with_name(csv_path.name + ".meta.jsonl")


def append_metadata(csv_path: Path, run_id: str, facts: Mapping[str, Any]) -> None:
    append_text(metadata_path(csv_path), json.dumps({"run_id": run_id, **facts}) + "\n")
