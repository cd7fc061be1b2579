"""Writing a command's findings to the files that --json, --junit and --prometheus name."""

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
FINDINGS_FILE_NAME = "findings.json"  # in the folder that --out names


def unfinished_finding(reason: str) -> Finding:
    return Finding("run", "unknown", f"the command did not finish: {reason}")


class FindingFiles:
    """A command's findings, and the files that they go to, by format."""

    def __init__(
        self, command: str, paths: Mapping[str, Path], write_stdout: Callable[[str], object]
    ) -> None:
        self.findings: list[Finding] = []
        self._command, self._write_stdout = command, write_stdout
        self._files: list[tuple[str, Path]] = []
        for kind, path in paths.items():
            self.add_file(kind, path)

    def add_file(self, kind: str, path: Path) -> None:
        """Add a file of a format. Refuse it if it is not writable or holds something else."""
        if path != STANDARD_OUTPUT:
            check_writable(path)
            if path.exists() and not _is_empty_or_ours(kind, path):
                raise BadInput(
                    f"{path} was not written by --{kind}, and was left as it is. "
                    "Write to another file"
                )
        self._files.append((kind, path))

    def begin(self) -> None:
        """Write `unknown` to the files, so that a killed command leaves no earlier pass there."""
        running = unfinished_finding("it is still running, or was ended before it could judge")
        findings = [*self.findings, running]
        for kind, path in self._files:
            if path != STANDARD_OUTPUT:
                replace_file(path, _exporter(kind).render(self._command, findings).encode())

    def end(self) -> None:
        """Write the final findings to the files."""
        findings = self.findings or [unfinished_finding("it judged nothing")]
        for kind, path in self._files:
            text = _exporter(kind).render(self._command, findings)
            if path == STANDARD_OUTPUT:
                self._write_stdout(text)
            else:
                replace_file(path, text.encode())

    @contextmanager
    def collecting(self) -> Iterator[list[Finding]]:
        """Yield the list of findings, and write it however the block ends."""
        self.begin()
        try:
            yield self.findings
        except BaseException as error:
            self.findings.append(unfinished_finding(first_line(error)))
            raise
        finally:
            self.end()


@contextmanager
def reset_verdict_on_error(command: str, argv: Sequence[str]) -> Iterator[None]:
    """If the block fails, set the verdict to `unknown` in each findings file it has not written.

    Only the flags that name such files are parsed here, since any other may be at fault.
    """
    before = {file: _inode_and_mtime(file[1]) for file in _finding_files_in(command, argv)}
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        for (kind, path), identity in before.items():
            if identity and identity == _inode_and_mtime(path):
                with suppress(BadInput, OSError):
                    _reset_verdict(command, kind, path, first_line(error))
        raise


def _finding_files_in(command: str, argv: Sequence[str]) -> list[tuple[str, Path]]:
    """Return the format and path of each findings file that the command line names."""
    parser = ArgumentParser(add_help=False, allow_abbrev=False)
    for kind in (*FORMATS, "out"):
        parser.add_argument(f"--{kind}", type=Path, nargs="?", action="append", default=[])
    paths = vars(parser.parse_known_args([word for word in argv if word != "--"])[0])
    files = [(kind, path) for kind in FORMATS for path in paths[kind] if path]
    # The findings of `tune` describe its env.sh, which a refused command leaves as it was.
    if command == "accept":
        files += [("json", folder / FINDINGS_FILE_NAME) for folder in paths["out"] if folder]
    return files


def _inode_and_mtime(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        if path.is_file():
            return path.stat().st_ino, path.stat().st_mtime_ns
    return None


def _reset_verdict(command: str, kind: str, path: Path, reason: str) -> None:
    """Make a file of ours say `unknown`. If even that cannot be written, leave it empty."""
    if not _is_empty_or_ours(kind, path):
        return
    content = _exporter(kind).render(command, [unfinished_finding(reason)]).encode()
    try:
        replace_file(path, content)
    except BadInput:
        # Writing in place needs no room for a second copy, and no right to write to the folder.
        path.write_bytes(content)


def _exporter(kind: str) -> ModuleType:
    """Import the module that renders a format."""
    return import_module(f"allreduce_bench.results.exporters.{kind}")


def _is_empty_or_ours(kind: str, path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(200)
    return not start.strip() or _exporter(kind).SIGNATURE.encode() in start
