"""Where a command's findings go: --json, --junit and --prometheus."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType

from allreduce_bench.errors import BadInput, first_line
from allreduce_bench.results.files import STANDARD_OUTPUT, check_writable, replace_file
from allreduce_bench.results.findings import Finding

FORMATS = ("json", "junit", "prometheus")
IN_A_FOLDER = "findings.json"  # that --out names


def unfinished(why: str) -> Finding:
    return Finding("run", "unknown", f"the command did not finish: {why}")


class FindingFiles:
    """Making one refuses a file that could not be written, or that holds something else."""

    def __init__(
        self, command: str, paths: Mapping[str, Path], write_stdout: Callable[[str], object]
    ) -> None:
        self.findings: list[Finding] = []
        self._command, self._write_stdout = command, write_stdout
        self._files: list[tuple[str, Path]] = []
        for name, path in paths.items():
            self.add_file(name, path)

    def add_file(self, name: str, path: Path) -> None:
        if path != STANDARD_OUTPUT:
            _check(name, path)
        self._files.append((name, path))

    def begin(self) -> None:
        """If the command is killed, its files must not go on saying that the last one passed."""
        so_far = [
            *self.findings,
            unfinished("it is still running, or was ended before it could judge"),
        ]
        for name, path in self._files:
            if path != STANDARD_OUTPUT:
                replace_file(path, _exporter(name).render(self._command, so_far).encode())

    def end(self) -> None:
        findings = self.findings or [unfinished("it judged nothing")]
        for name, path in self._files:
            text = _exporter(name).render(self._command, findings)
            if path == STANDARD_OUTPUT:
                self._write_stdout(text)
            else:
                replace_file(path, text.encode())

    @contextmanager
    def collecting(self) -> Iterator[list[Finding]]:
        """Write the findings that the block adds, however it ends."""
        self.begin()
        try:
            yield self.findings
        except BaseException as error:
            self.findings.append(unfinished(first_line(error)))
            raise
        finally:
            self.end()


def _exporter(name: str) -> ModuleType:
    return import_module(f"allreduce_bench.results.exporters.{name}")


def _check(name: str, path: Path) -> None:
    check_writable(path)
    if path.exists():
        with path.open("rb") as file:
            start = file.read(200)
        if start.strip() and _exporter(name).MARK.encode() not in start:
            raise BadInput(
                f"{path} was not written by --{name}, and was left as it is. Write to another file"
            )
