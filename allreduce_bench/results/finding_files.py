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


def unfinished(why: str) -> Finding:
    return Finding("run", "unknown", f"the command did not finish: {why}")


class FindingFiles:
    """Making one refuses a file that could not be written, or that holds something else."""

    def __init__(
        self, command: str, paths: Mapping[str, Path], write_stdout: Callable[[str], object]
    ) -> None:
        self.findings: list[Finding] = []
        self._command, self._paths, self._write_stdout = command, paths, write_stdout
        for name, path in paths.items():
            if path != STANDARD_OUTPUT:
                _check(name, path)

    def begin(self) -> None:
        """If the command is killed, its files must not go on saying that the last one passed."""
        placeholder = [unfinished("it is still running, or was ended before it could judge")]
        for name, path in self._paths.items():
            if path != STANDARD_OUTPUT:
                replace_file(path, _exporter(name).render(self._command, placeholder).encode())

    def end(self) -> None:
        findings = self.findings or [unfinished("it judged nothing")]
        for name, path in self._paths.items():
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
