"""Where a launch's results go. Exactly one process writes them."""

from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Protocol

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.errors import BadInput
from allreduce_bench.results.files import STANDARD_OUTPUT, check_picture, check_writable
from allreduce_bench.results.finding_files import FORMATS, FindingFiles
from allreduce_bench.results.findings import Finding
from allreduce_bench.results.metadata import append_metadata, metadata_path
from allreduce_bench.results.rows import BenchmarkRow, LinkRow, Row, SampleRow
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
        self.verdicts = FindingFiles(command, outputs.paths(*FORMATS), write_stdout)
        self._csv = outputs.csv and open_csv(outputs.csv, row_type, write_stdout)
        self._samples = outputs.samples and open_csv(outputs.samples, SampleRow, write_stdout)
        if outputs.csv_file:
            check_writable(metadata_path(outputs.csv_file))
        if outputs.plot:
            check_picture(outputs.plot)

    def add_environment(self, run_id: str, facts: Mapping[str, Any]) -> None:
        if self.replaces:
            facts, self.replaces = {**facts, "replaces": self.replaces}, None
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

    def add_samples(self, run_id: str, case: str, rank: int, seconds: Array) -> None:
        if self._samples:
            self._samples.append(
                SampleRow(run_id=run_id, case=case, rank=rank, step=step, time_us=time * 1e6)
                for step, time in enumerate(seconds.tolist())
            )
