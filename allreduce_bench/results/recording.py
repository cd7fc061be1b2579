"""Where a launch's results go. Exactly one process writes them."""

import json
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Protocol

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.errors import EXIT_BAD_INPUT, EXIT_OK, BadInput
from allreduce_bench.results.files import (
    STANDARD_OUTPUT,
    check_picture,
    check_writable,
    replace_file,
)
from allreduce_bench.results.finding_files import FORMATS, FindingFiles
from allreduce_bench.results.findings import Finding
from allreduce_bench.results.metadata import (
    NO_ROWS,
    append_metadata,
    has_run_before,
    metadata_path,
    started_path,
)
from allreduce_bench.results.rows import BenchmarkRow, LinkRow, Row, SampleRow, new_run_id, now
from allreduce_bench.results.writing import CsvFile, CsvStream


@dataclass(frozen=True)
class Outputs:
    """Each path is the value of the flag of its name."""

    csv: Path | None = None
    samples: Path | None = None
    plot: Path | None = None
    json: Path | None = None
    junit: Path | None = None
    prometheus: Path | None = None
    label: str | None = None

    @classmethod
    def from_args(cls, args: Namespace) -> "Outputs":
        outputs = cls(**{field.name: getattr(args, field.name, None) for field in fields(cls)})
        flags: dict[Path, str] = {}
        for name, path in outputs.paths("csv", "samples", "plot", *FORMATS).items():
            place = path if path == STANDARD_OUTPUT else path.resolve()
            if flags.setdefault(place, name) != name:
                raise BadInput(
                    f"--{flags[place]} and --{name} name the same file. Give each its own"
                )
            if name == "csv":
                flags[metadata_path(place).resolve()] = name
        return outputs

    def paths(self, *names: str) -> dict[str, Path]:
        return {name: getattr(self, name) for name in names if getattr(self, name)}

    @property
    def csv_file(self) -> Path | None:
        return None if self.csv == STANDARD_OUTPUT else self.csv

    @property
    def takes_stdout(self) -> bool:
        """If so, the console's lines go to stderr."""
        return STANDARD_OUTPUT in self.paths("csv", "samples", *FORMATS).values()


class Recorder(Protocol):
    def add_environment(self, run_id: str, facts: Mapping[str, Any]) -> None: ...

    def add_rows(self, rows: Sequence[Row]) -> None: ...

    def add_findings(self, findings: Sequence[Finding]) -> None: ...

    def add_samples(self, run_id: str, case: str, rank: int, seconds: Array) -> None: ...


def open_csv(
    path: Path, row_type: type[Row], write_stdout: Callable[[str], object]
) -> CsvFile | CsvStream:
    return CsvStream(write_stdout, row_type) if path == STANDARD_OUTPUT else CsvFile(path, row_type)


class ResultFiles:
    """Making one refuses outputs that could not be written, and changes nothing."""

    def __init__(
        self,
        command: str,
        outputs: Outputs,
        row_type: type[Row],
        write_stdout: Callable[[str], object],
    ) -> None:
        self.outputs = outputs
        self.rows: list[Row] = []
        self.replaces: str | None = None  # the interrupted launch that the next one makes up for
        self.campaign: str | None = None  # an id that the launches of one command share
        self._row_type = row_type
        self._started: dict[str, Any] | None = None  # the record of a launch that has no row yet
        self.verdicts = FindingFiles(command, outputs.paths(*FORMATS), write_stdout)
        self._csv = outputs.csv and open_csv(outputs.csv, row_type, write_stdout)
        self._samples = outputs.samples and open_csv(outputs.samples, SampleRow, write_stdout)
        if outputs.csv_file:
            check_writable(metadata_path(outputs.csv_file))
        if outputs.plot:
            check_picture(outputs.plot)

    def start_launch(self, run_id: str, command: str) -> None:
        """Leave a trace of a launch, which stays if it is killed before its first row."""
        if csv := self.outputs.csv_file:
            self._started = {"run_id": run_id, **self._no_rows_record(command)}
            with suppress(BadInput):  # The CSV may be writable in a folder that is not.
                replace_file(started_path(csv, run_id), json.dumps(self._started).encode())

    def end_launch(self, exit_code: int) -> None:
        """Move the trace of a failed launch into the metadata, and remove that of any other."""
        started, self._started = self._started, None
        if started and (csv := self.outputs.csv_file):
            if exit_code not in (EXIT_OK, EXIT_BAD_INPUT):
                append_metadata(csv, started["run_id"], started)
            started_path(csv, started["run_id"]).unlink(missing_ok=True)

    def record_refusal(self, command: str) -> None:
        """Record a refused command as a failed launch, if it has worked before.

        Then it is no typing error: something that it needs has gone, such as the MPI library.
        """
        csv = self.outputs.csv_file
        with suppress(BadInput):  # The refusal is the message to give.
            if csv and not self.rows and has_run_before(csv, command):
                append_metadata(csv, new_run_id(), self._no_rows_record(command))

    def _no_rows_record(self, command: str) -> dict[str, Any]:
        return {
            NO_ROWS: self._row_type.SCHEMA,
            "timestamp": now(),
            "command": command,
            "label": self.outputs.label,
            "campaign": self.campaign,
            "replaces": self.replaces,
        }

    def add_environment(self, run_id: str, facts: Mapping[str, Any]) -> None:
        if self.replaces:
            facts, self.replaces = {**facts, "replaces": self.replaces}, None
        if self.campaign:
            facts = {**facts, "campaign": self.campaign}
        if self.outputs.csv_file:
            append_metadata(self.outputs.csv_file, run_id, facts)

    def add_findings(self, findings: Sequence[Finding]) -> None:
        self.verdicts.findings += findings

    def add_rows(self, rows: Sequence[Row]) -> None:
        for row in rows:
            if isinstance(row, BenchmarkRow | LinkRow):
                row.label = self.outputs.label
        if self._csv:
            self._csv.append(rows)
        self.rows += rows
        if rows:
            self.end_launch(EXIT_OK)  # From here on, its rows show how far it came.

    def add_samples(self, run_id: str, case: str, rank: int, seconds: Array) -> None:
        if self._samples:
            self._samples.append(
                SampleRow(run_id=run_id, case=case, rank=rank, step=step, time_us=time * 1e6)
                for step, time in enumerate(seconds.tolist())
            )
