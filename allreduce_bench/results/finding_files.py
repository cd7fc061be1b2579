"""Where a command's findings go: --json, --junit and --prometheus."""

from argparse import ArgumentParser
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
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


@contextmanager
def no_stale_verdict(command: str, argv: Sequence[str]) -> Iterator[None]:
    """If the block fails before it has written a file of findings, take the last verdict out of it.

    Only the flags that name such files are parsed here, since any other may be at fault.
    """
    files = [(name, path, _version(path)) for name, path in _named_files(command, argv)]
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        for name, path, version in files:
            if version and version == _version(path):
                with suppress(BadInput, OSError):
                    _withdraw(command, name, path, first_line(error))
        raise


def _named_files(command: str, argv: Sequence[str]) -> list[tuple[str, Path]]:
    parser = ArgumentParser(add_help=False, allow_abbrev=False)
    for name in (*FORMATS, "out"):
        parser.add_argument(f"--{name}", type=Path, nargs="?")
    paths = vars(parser.parse_known_args(argv)[0])
    files = [(name, paths[name]) for name in FORMATS if paths[name]]
    # The findings of `tune` describe its env.sh, which a refused command leaves as it was.
    if paths["out"] and command == "accept":
        files.append(("json", paths["out"] / IN_A_FOLDER))
    return files


def _version(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        if path.is_file():
            return path.stat().st_ino, path.stat().st_mtime_ns
    return None


def _withdraw(command: str, name: str, path: Path, why: str) -> None:
    """Make a file of ours say `unknown`. If even that cannot be written, leave it empty."""
    if not _is_ours(name, path):
        return
    content = _exporter(name).render(command, [unfinished(why)]).encode()
    try:
        replace_file(path, content)
    except BadInput:
        # Writing in place needs no room for a second copy, and no right to write to the folder.
        path.write_bytes(content)


def _exporter(name: str) -> ModuleType:
    return import_module(f"allreduce_bench.results.exporters.{name}")


def _is_ours(name: str, path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(200)
    return not start.strip() or _exporter(name).MARK.encode() in start


def _check(name: str, path: Path) -> None:
    check_writable(path)
    if path.exists() and not _is_ours(name, path):
        raise BadInput(
            f"{path} was not written by --{name}, and was left as it is. Write to another file"
        )
