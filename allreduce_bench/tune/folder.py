"""The folder that `tune` writes: env.sh, and the files that it names."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from hashlib import sha256
from pathlib import Path

from allreduce_bench.errors import BadInput
from allreduce_bench.results.files import check_writable, replace_file
from allreduce_bench.text import one_line
from allreduce_bench.tune.libraries import LIBRARIES

_FIRST_LINE = "# Written by allreduce-bench tune. Source it before you launch.\n"


def present_settings() -> dict[str, str]:
    """Those of an earlier env.sh, or the user's own, on which any gain is measured."""
    pattern = "|".join(library.variables for library in LIBRARIES)
    return {name: value for name, value in os.environ.items() if re.fullmatch(pattern, name)}


def _exports(settings: Mapping[str, str]) -> list[str]:
    return [f"export {name}={shlex.quote(value)}\n" for name, value in sorted(settings.items())]


class Folder:
    """Making one refuses a folder that cannot be written, or whose env.sh would be lost."""

    def __init__(self, path: Path) -> None:
        self.path, self.script = path.absolute(), path / "env.sh"
        self._drafts: set[Path] = set()
        try:
            path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise BadInput(f"cannot make {path}: {error.strerror}. Choose another --out") from None
        check_writable(self.script)
        if self.script.exists():
            self._refuse_to_lose(os.fsdecode(self.script.read_bytes()))

    def _refuse_to_lose(self, script: str) -> None:
        if _FIRST_LINE.strip() not in script:
            raise BadInput(
                f"{self.script} is not tune's own, so it was left as it is. Choose another --out"
            )
        exports = set(re.findall(r"^export .*", script, re.MULTILINE))
        if not exports <= set("".join(_exports(present_settings())).splitlines()):
            raise BadInput(
                f"{self.script} holds settings that this shell lacks, and they would be lost. "
                "Source it to build on them, or remove it, or choose another --out"
            )

    def write_file(self, name: str, content: str) -> Path:
        """Named by its content, so that a shell which sourced an earlier env.sh keeps its file."""
        stem, _, suffix = name.rpartition(".")
        path = self.path / f"{stem}-{sha256(content.encode()).hexdigest()[:8]}.{suffix}"
        if not path.exists():
            self._drafts.add(path)
        replace_file(path, content.encode())
        return path

    def write_script(self, settings: Mapping[str, str], comments: Sequence[str]) -> None:
        whole = present_settings() | dict(settings)
        lines = [f"# {one_line(comment)}\n" for comment in comments]
        lines += _exports(whole)
        replace_file(self.script, os.fsencode("".join([_FIRST_LINE, *lines])))
        self._drafts -= set(map(Path, whole.values()))

    def remove_drafts(self) -> None:
        for path in self._drafts:
            path.unlink(missing_ok=True)
