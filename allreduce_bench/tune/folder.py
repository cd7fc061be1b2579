"""The folder that `tune` writes, and the env.sh in it."""

import os
import re
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from allreduce_bench.errors import BadInput
from allreduce_bench.results.files import check_writable, replace_file
from allreduce_bench.results.locks import Lock
from allreduce_bench.text import one_line
from allreduce_bench.tune.libraries import LIBRARIES

_FIRST_LINE = "# Written by allreduce-bench tune. Source it before you launch.\n"
_TUNED_VARIABLES = re.compile("|".join(library.variables for library in LIBRARIES))
_EXPORT = re.compile(r"^export (\w+)=(.*)", re.MULTILINE)
# Release 0.1 wrote rules into files of these names, and put their paths into these variables.
_RULES_FILE = re.compile(r"/(openmpi-[0-9a-f]{8}\.rules|nccl-tuner-[0-9a-f]{8}\.csv)'?$")
_RULES_VARIABLES = {
    "OMPI_MCA_coll_tuned_dynamic_rules_filename": (
        "OMPI_MCA_coll_tuned_use_dynamic_rules",
        "OMPI_MCA_coll_han_priority",
    ),
    "NCCL_TUNER_CONFIG_FILE": ("NCCL_TUNER_PLUGIN",),
}


def present_settings() -> dict[str, str]:
    """Return the settings of an earlier env.sh, or the user's own. Gains are measured over them."""
    return {name: value for name, value in os.environ.items() if _TUNED_VARIABLES.fullmatch(name)}


def _old_rules(settings: Mapping[str, str]) -> list[str]:
    """Name the variables with which release 0.1 turned on a file of rules."""
    return [
        variable
        for name, companions in _RULES_VARIABLES.items()
        if _RULES_FILE.search(settings.get(name, ""))
        for variable in (name, *companions)
        if variable in settings
    ]


class TuningFolder:
    """The folder of one `tune` at a time. It never loses a setting that its env.sh holds."""

    def __init__(self, path: Path) -> None:
        self.path, self.script = path.absolute(), path / "env.sh"
        self._exports: dict[str, str] = {}  # those of the env.sh that is there, as it quotes them
        self._unset: list[str] = []

    @contextmanager
    def locked(self) -> Iterator[None]:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise BadInput(
                f"cannot make {self.script.parent}: {error.strerror}. Choose another --out"
            ) from None
        check_writable(self.script)
        lock = Lock(self.script)
        if not lock.acquire():
            raise BadInput(
                f"another tune is writing to {self.script.parent}. Wait for it to end, or choose "
                "another --out"
            )
        try:
            yield
        finally:
            lock.release()

    def read_script(self) -> None:
        """Refuse an env.sh that is not ours, or whose settings this shell lacks."""
        self._exports = {}
        if self.script.exists():
            script = os.fsdecode(self.script.read_bytes())
            if _FIRST_LINE.strip() not in script:
                raise BadInput(
                    f"{self.script} is not tune's own, so it was left as it is. Choose another "
                    "--out"
                )
            self._exports = dict(_EXPORT.findall(script))
        for name in self._kept_exports():
            if name not in os.environ or shlex.quote(os.environ[name]) != self._exports[name]:
                raise BadInput(
                    f"{self.script} holds settings that this shell lacks, and they would be lost. "
                    "Source it to build on them, or remove it, or choose another --out"
                )

    def drop_old_rules(self) -> bool:
        """Take release 0.1's rules out of this process's environment, and say if there were any."""
        self._unset = _old_rules(os.environ)
        for name in self._unset:
            del os.environ[name]
        return bool(self._unset or _old_rules(self._exports))

    def refuse_to_lose(self, unsafe: Collection[str]) -> None:
        if lost := [name for name in self._kept_exports() if name in unsafe]:
            raise BadInput(
                f"{self.script} sets {', '.join(lost)}, which gives wrong results for some legal "
                "MPI programs. Pass --builtin-ops-only to build on it. To start afresh, remove "
                "the file and tune in a shell that has not sourced it"
            )

    def write_script(
        self, settings: Mapping[str, str], comments: Sequence[str], last_lines: Sequence[str]
    ) -> None:
        self.read_script()  # On a disk without locks, another tune may have written it meanwhile.
        lines = [f"# {one_line(comment)}" for comment in comments]
        lines += [f"unset {name}" for name in self._unset or _old_rules(self._exports)]
        lines += [f"export {name}={shlex.quote(value)}" for name, value in sorted(settings.items())]
        text = _FIRST_LINE + "".join(f"{line}\n" for line in (*lines, *last_lines))
        if _old_rules(self._exports):
            replace_file(self.path / "env.sh.old", self.script.read_bytes())
        replace_file(self.script, os.fsencode(text))

    def _kept_exports(self) -> list[str]:
        dropped = _old_rules(self._exports)
        return [n for n in self._exports if _TUNED_VARIABLES.fullmatch(n) and n not in dropped]
