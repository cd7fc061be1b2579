"""Saving a launch's rows, metadata and findings. Exactly one process writes them."""

import json
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Protocol

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.errors import EXIT_BAD_INPUT, EXIT_OK, BadInput
from allreduce_bench.results import files, metadata
from allreduce_bench.results.files import STANDARD_OUTPUT
from allreduce_bench.results.finding_files import FORMATS, FindingFiles
from allreduce_bench.results.findings import Finding
from allreduce_bench.results.rows import BenchmarkRow, LinkRow, Row, SampleRow, new_run_id, now
from allreduce_bench.results.writing import CsvFile, CsvStream


@dataclass(frozen=True)
class Outputs:
    """The output options. Each field is the value of the flag of the same name."""

    csv: Path | None = None
    samples: Path | None = None
    plot: Path | None = None
    json: Path | None = None
    junit: Path | None = None
    prometheus: Path | None = None
    label: str | None = None

    @classmethod
    def from_args(cls, args: Namespace) -> "Outputs":
        """Take the options from parsed arguments, and refuse two that name the same file."""
        outputs = cls(**{field.name: getattr(args, field.name, None) for field in fields(cls)})
        flags: dict[Path, str] = {}
        for name, path in outputs.paths("csv", "samples", "plot", *FORMATS).items():
            resolved = path if path == STANDARD_OUTPUT else path.resolve()
            if flags.setdefault(resolved, name) != name:
                raise BadInput(f"--{flags[resolved]} and --{name} name the same file. Change one")
            if name == "csv":
                flags[metadata.metadata_path(resolved).resolve()] = name
        return outputs

    def paths(self, *names: str) -> dict[str, Path]:
        """Return the path of each of these options that was given."""
        return {name: getattr(self, name) for name in names if getattr(self, name)}

    @property
    def csv_file(self) -> Path | None:
        """The path of --csv, unless that is standard output."""
        return None if self.csv == STANDARD_OUTPUT else self.csv

    @property
    def takes_stdout(self) -> bool:
        """Whether an output goes to stdout, in which case the console's lines go to stderr."""
        return STANDARD_OUTPUT in self.paths("csv", "samples", *FORMATS).values()


class Recorder(Protocol):
    """Where a job sends its results: to the files, or to the process that writes them."""

    def add_environment(self, run_id: str, facts: Mapping[str, object]) -> None: ...

    def add_rows(self, rows: Sequence[Row]) -> None: ...

    def add_findings(self, findings: Sequence[Finding]) -> None: ...

    def add_samples(self, run_id: str, case: str, rank: int, seconds: Array) -> None: ...


def open_csv(
    path: Path, row_type: type[Row], write_stdout: Callable[[str], object]
) -> CsvFile | CsvStream:
    return CsvStream(write_stdout, row_type) if path == STANDARD_OUTPUT else CsvFile(path, row_type)


class ResultFiles:
    """A command's output files. The constructor refuses unwritable ones, and changes nothing."""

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
        self._started: dict[str, object] | None = None  # the record of a launch with no row yet
        self.verdicts = FindingFiles(command, outputs.paths(*FORMATS), write_stdout)
        self._csv = outputs.csv and open_csv(outputs.csv, row_type, write_stdout)
        self._samples = outputs.samples and open_csv(outputs.samples, SampleRow, write_stdout)
        if outputs.csv_file:
            files.check_writable(metadata.metadata_path(outputs.csv_file))
        if outputs.plot:
            files.check_image_path(outputs.plot)

    def start_launch(self, run_id: str, command: str) -> None:
        """Write a launch's `started` file, which stays if it is killed before its first row."""
        if csv := self.outputs.csv_file:
            self._started = {"run_id": run_id, **self._no_rows_record(command)}
            with suppress(BadInput):  # The CSV may be writable in a folder that is not.
                content = json.dumps(self._started).encode()
                files.replace_file(metadata.started_path(csv, run_id), content)

    def end_launch(self, exit_code: int) -> None:
        """Remove the launch's `started` file. If it failed, first copy that into the metadata."""
        started, self._started = self._started, None
        if started and (csv := self.outputs.csv_file):
            run_id = str(started["run_id"])
            if exit_code not in (EXIT_OK, EXIT_BAD_INPUT):
                metadata.append_metadata(csv, run_id, started)
            metadata.started_path(csv, run_id).unlink(missing_ok=True)

    def end_early(self, reason: str, say: Callable[[str], None]) -> None:
        """Write what is still missing, as the job is about to end. Any thread may call this."""

    def record_refusal(self, command: str) -> None:
        """Record a refused command as a failed launch, if it has worked before.

        It is then no typing error: something that it needs has gone, such as the MPI library.
        """
        csv = self.outputs.csv_file
        with suppress(BadInput):  # An error here must not hide the refusal.
            if csv and not self.rows and metadata.has_run_before(csv, command):
                metadata.append_metadata(csv, new_run_id(), self._no_rows_record(command))

    def _no_rows_record(self, command: str) -> dict[str, object]:
        return {
            metadata.NO_ROWS: self._row_type.SCHEMA,
            "timestamp": now(),
            "command": command,
            "label": self.outputs.label,
            "campaign": self.campaign,
            "replaces": self.replaces,
        }

    def add_environment(self, run_id: str, facts: Mapping[str, object]) -> None:
        if self.replaces:
            facts, self.replaces = {**facts, "replaces": self.replaces}, None
        if self.campaign:
            facts = {**facts, "campaign": self.campaign}
        if self.outputs.csv_file:
            metadata.append_metadata(self.outputs.csv_file, run_id, facts)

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
