"""Where a launch's results go. Exactly one process writes them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.errors import BadInput
from allreduce_bench.results.metadata import append_metadata, metadata_path
from allreduce_bench.results.rows import BenchmarkRow, Row, SampleRow
from allreduce_bench.results.writing import CsvFile, check_picture, check_writable


@dataclass(frozen=True)
class Outputs:
    csv: Path | None = None
    samples: Path | None = None
    plot: Path | None = None
    label: str | None = None


class Recorder(Protocol):
    def add_environment(self, run_id: str, facts: Mapping[str, Any]) -> None: ...

    def add_rows(self, rows: Sequence[Row]) -> None: ...

    def add_samples(self, run_id: str, case: str, rank: int, seconds: Array) -> None: ...


class ResultFiles:
    """Making one refuses outputs that could not be written, and changes nothing."""

    def __init__(self, outputs: Outputs, row_type: type[Row]) -> None:
        self.outputs = outputs
        self.rows: list[Row] = []
        csv = outputs.csv
        paths = [csv, csv and metadata_path(csv), outputs.samples, outputs.plot]
        named = [path.resolve() for path in paths if path]
        if len(set(named)) < len(named):
            raise BadInput("--csv, --samples and --plot name the same file. Give each its own")
        self._csv = CsvFile(csv, row_type) if csv else None
        self._samples = CsvFile(outputs.samples, SampleRow) if outputs.samples else None
        if csv:
            check_writable(metadata_path(csv))
        if outputs.plot:
            check_picture(outputs.plot)

    def add_environment(self, run_id: str, facts: Mapping[str, Any]) -> None:
        if self._csv:
            append_metadata(self._csv.path, run_id, facts)

    def add_rows(self, rows: Sequence[Row]) -> None:
        for row in rows:
            if isinstance(row, BenchmarkRow):
                row.label = self.outputs.label
        if self._csv:
            self._csv.append(rows)
        self.rows += rows

    def add_samples(self, run_id: str, case: str, rank: int, seconds: Array) -> None:
        if self._samples:
            self._samples.append(
                SampleRow(run_id=run_id, case=case, rank=rank, step=step, time_us=time * 1e6)
                for step, time in enumerate(seconds.tolist())
            )
