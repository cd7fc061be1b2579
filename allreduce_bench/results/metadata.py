"""What each run ran on: one JSON object per line in `FILE.meta.jsonl`, keyed by `run_id`."""

import glob
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from allreduce_bench.errors import BadInput
from allreduce_bench.results.files import append_text
from allreduce_bench.text import read_lines
from allreduce_bench.units import GIB

# The key that marks a launch with no saved row. Its value is the schema of the rows that it lacks.
NO_ROWS = "no_rows_of"
_LABEL_FLAG = re.compile(r" --label[ =](?:'[^']*'|\S)+| '--label=[^']*'")


def command_without_label(command: object) -> str:
    """Return a saved command line without --label, which a nightly job may change each night."""
    return _LABEL_FLAG.sub("", str(command))


def has_run_before(csv_path: Path, command: str) -> bool:
    """Return whether an earlier launch of this command got as far as measuring into this CSV."""
    wanted = command_without_label(command)
    return any(
        not facts.get(NO_ROWS) and command_without_label(facts.get("command")) == wanted
        for _, facts in read_records(metadata_path(csv_path), [])
    )


def metadata_path(csv_path: Path) -> Path:
    return csv_path.with_name(csv_path.name + ".meta.jsonl")


def started_path(csv_path: Path, run_id: str) -> Path:
    """Return the file that holds a launch's record until its first row. A kill leaves it behind."""
    return csv_path.with_name(f"{csv_path.name}.started-{run_id}")


def append_metadata(csv_path: Path, run_id: str, facts: Mapping[str, object]) -> None:
    append_text(metadata_path(csv_path), json.dumps({"run_id": run_id, **facts}) + "\n")


def read_metadata(csv_path: Path, warnings: list[str]) -> dict[str, dict[str, Any]]:
    """Return the environments by run id. Rows are usable without them, so errors only warn."""
    pattern = started_path(Path(glob.escape(csv_path.name)), "*").name
    paths = [*sorted(csv_path.parent.glob(pattern)), metadata_path(csv_path)]
    return dict(record for path in paths for record in read_records(path, warnings))


def read_records(
    path: Path, warnings: list[str], limit: int = GIB
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the run id and environment on each line of a metadata file. Errors only warn."""
    try:
        for number, line in enumerate(read_lines(path, limit) if path.is_file() else (), 1):
            try:
                if line.strip():
                    environment = json.loads(line)
                    yield str(environment.pop("run_id")), environment
            except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
                warnings.append(f"{path}, line {number}: skipped, as it is cut short or not ours")
    except BadInput as error:
        warnings.append(str(error))
