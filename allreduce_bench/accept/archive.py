"""The earlier runs in an acceptance folder.

Before the CSV files grow too large to read, they move into a numbered folder under `archive/`.
Each of those gets a summary, so that no later run has to read its links or its metadata again.
A "part" is the acceptance folder itself, or one of those numbered folders.
"""

import csv
import json
import math
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from allreduce_bench.errors import BadInput, first_line
from allreduce_bench.results.files import check_writable, replace_file
from allreduce_bench.results.metadata import metadata_path, read_records
from allreduce_bench.results.reading import Results, read_rows
from allreduce_bench.results.rows import CollectiveRow, LinkRow, Row, now
from allreduce_bench.results.writing import CsvFile, CsvStream
from allreduce_bench.text import is_utf8, read_lines
from allreduce_bench.units import MIB

STAGES: dict[str, type[Row]] = {
    "hosts": CollectiveRow,
    "links": LinkRow,
    "sweep": CollectiveRow,
    "burn-in": CollectiveRow,
}
FOUND_FAULTS = "found_faults"  # a key of the sweep's metadata, which only a finished run has
_MAX_FILE_BYTES = 64 * MIB
_MAX_RUNS_ON_TIME_AXIS = 5000
_MAX_BASELINES_TRIED = 3
_NO_SIZE_LIMIT = sys.maxsize  # these files are read line by line, and little of them is kept
_FINISHED_RUNS, _SLOWEST_LINKS = "finished-runs.json", "slowest-links.csv"
_READ_ERRORS = (BadInput, OSError, csv.Error)


def open_stage_files(folder: Path, warnings: list[str]) -> dict[str, CsvFile]:
    """Return each stage's CSV file. If one is too large or is damaged, archive them all first."""
    paths = {stage: folder / f"{stage}.csv" for stage in STAGES}
    moving = folder / "archive" / ".moving"
    must_archive = moving.exists()  # The last move was interrupted.
    for stage, path in paths.items():
        if not metadata_path(path).exists():
            CsvFile(path, STAGES[stage])  # This refuses someone else's file, which must not move.
        if any(_size_or_zero(file) > _MAX_FILE_BYTES for file in (path, metadata_path(path))):
            must_archive = True
        elif not _can_append_to(path, STAGES[stage]):
            warnings.append(f"{path} cannot be appended to, so it moves to {moving.parent}")
            must_archive = True
    if must_archive:
        moving.mkdir(parents=True, exist_ok=True)
        for path in paths.values():
            for file in (path, metadata_path(path)):
                if file.exists() and not (moving / file.name).exists():
                    file.rename(moving / file.name)
        last = max((int(part.name[:6]) for part in _parts_newest_first(folder)[1:]), default=0)
        moving.rename(moving.with_name(f"{last + 1:06}-{now()[:10]}"))
    return {stage: CsvFile(path, STAGES[stage]) for stage, path in paths.items()}


def read_baseline_run(folder: Path, warnings: list[str]) -> Results | None:
    """Return the last run that found no fault, or else the last that finished.

    If a faulty run could replace a good baseline, a retry would clear any regression. Return None
    if the runs are too damaged to read.
    """
    damage: list[str] = []
    finished = [
        (part, run_id, found_faults)
        for part in _parts_newest_first(folder)
        for run_id, found_faults in reversed(_finished_runs(part, damage).items())
    ]
    if not finished and not damage:
        raise BadInput(
            f"{folder} holds no run that finished. Give --baseline a folder that `accept` wrote "
            "without --quick"
        )
    warnings += damage
    candidates = [run for run in finished if not run[2]] or finished
    for part, run_id, _ in candidates[:_MAX_BASELINES_TRIED]:
        try:
            return _read_run(part, run_id)
        except _READ_ERRORS:
            warnings.append(f"run {run_id} in {part} is damaged, so it is not the baseline")
    return None


def time_axis_rows(folder: Path, warnings: list[str]) -> list[Row]:
    """Return each run's sweep and slowest link. What cannot be read is left out, with a warning."""
    rows: list[Row] = []
    run_ids: set[str] = set()
    for part in _parts_newest_first(folder):
        links = (_slowest_links if part == folder else _cached_slowest_links)(part, warnings)
        found = [*_readable_rows(part / "sweep.csv", warnings), *links]
        rows[:0] = found
        run_ids.update(row.run_id for row in found)
        if len(run_ids) >= _MAX_RUNS_ON_TIME_AXIS:
            break
    return rows


def _parts_newest_first(folder: Path) -> list[Path]:
    return [folder, *sorted(folder.glob(f"archive/{'[0-9]' * 6}-*"), reverse=True)]


def _size_or_zero(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _can_append_to(path: Path, row_type: type[Row]) -> bool:
    try:
        for file in (path, metadata_path(path)):
            check_writable(file)
            if _size_or_zero(file):
                with file.open("rb") as opened:
                    # Damage can look like another encoding. Converting the file would spread it.
                    if not is_utf8(opened):
                        return False
        if _size_or_zero(path):
            CsvFile(path, row_type).append([])
    except _READ_ERRORS:
        return False
    return True


def _finished_runs(part: Path, warnings: list[str]) -> dict[str, bool]:
    """Map the id of each finished run, oldest first, to whether it found a fault."""
    with suppress(OSError, ValueError, AttributeError):
        saved = json.loads((part / _FINISHED_RUNS).read_text())
        return {run_id: bool(found_faults) for run_id, found_faults in saved.items()}
    records = read_records(metadata_path(part / "sweep.csv"), warnings, _NO_SIZE_LIMIT)
    return {run_id: bool(facts[FOUND_FAULTS]) for run_id, facts in records if FOUND_FAULTS in facts}


def _cached_slowest_links(part: Path, warnings: list[str]) -> list[Row]:
    """Return an archived part's slowest links, and save its summary if it has none."""
    path, damage = part / _SLOWEST_LINKS, list[str]()
    if (links := _readable_rows(path, damage)) and not damage:
        return links
    damage.clear()
    links, runs = _slowest_links(part, damage), _finished_runs(part, damage)
    warnings += damage
    # The summary only saves time. What could not be read at all is tried again on the next run.
    with suppress(*_READ_ERRORS):
        if runs:
            replace_file(part / _FINISHED_RUNS, json.dumps(runs).encode())
        if links:
            text: list[str] = []
            CsvStream(text.append, LinkRow).append(links)
            replace_file(path, "".join(text).encode(errors="replace"))
    return links


def _undamaged_lines(path: Path, warnings: list[str]) -> Iterator[str]:
    """Yield a file's lines. Blank out those that would stop the CSV parser from reading on."""
    for number, line in enumerate(read_lines(path, _NO_SIZE_LIMIT), 1):
        if line.count('"') % 2 or len(line) > csv.field_size_limit():  # unclosed, or too long
            warnings.append(f"{path}, line {number}: skipped, as it is damaged")
            yield "\n"
        else:
            yield line


def _readable_rows(path: Path, warnings: list[str]) -> list[Row]:
    try:
        if _size_or_zero(path):
            return read_rows(path, _undamaged_lines(path, warnings), warnings, skips_bad_rows=True)
    except _READ_ERRORS as error:
        warnings.append(first_line(error))
    return []


def _slowest_links(part: Path, warnings: list[str]) -> list[Row]:
    """Return each run's slowest link on each rail. Of a file's millions, only these become rows."""
    path = part / "links.csv"
    slowest: dict[tuple[str, str], tuple[float, str]] = {}
    try:
        if not _size_or_zero(path):
            return []
        lines = _undamaged_lines(path, warnings)
        header = next(lines, "")
        columns = next(csv.reader([header]), [])
        run_column, rate_column = columns.index("run_id"), columns.index("gb_s")
        rail_column = columns.index("rail") if "rail" in columns else run_column
        for line in lines:
            cells = next(csv.reader([line])) if '"' in line else line.split(",")
            try:
                rate = float(cells[rate_column]) if len(cells) == len(columns) else 0
            except ValueError:
                continue  # a pair with no result
            if rate > 0:
                key = cells[run_column], cells[rail_column].strip()
                slowest[key] = min(slowest.get(key, (math.inf, "")), (rate, line))
        kept = iter([header, *(line.rstrip("\n") + "\n" for _, line in slowest.values())])
        return read_rows(path, kept, warnings, skips_bad_rows=True)
    except (*_READ_ERRORS, ValueError):
        warnings.append(f"{path} cannot be read, so its runs are not on the time axis")
        return []


def _read_run(part: Path, run_id: str) -> Results:
    """Return one run's results, or raise if any is damaged. Other runs' rows are not parsed."""
    records = read_records(metadata_path(part / "sweep.csv"), [], _NO_SIZE_LIMIT)
    environment = {other: facts for other, facts in records if other == run_id}
    results = Results([], environment)
    for stage in ("hosts", "links", "sweep"):
        if _size_or_zero(path := part / f"{stage}.csv"):
            lines = enumerate(read_lines(path, _NO_SIZE_LIMIT))
            own = (line for number, line in lines if not number or run_id in line)
            rows = read_rows(path, own, results.warnings)
            results.rows += (row for row in rows if row.run_id == run_id)
    if results.warnings or FOUND_FAULTS not in environment.get(run_id, {}):
        raise BadInput(f"some lines of run {run_id} in {part} are damaged")
    return results
