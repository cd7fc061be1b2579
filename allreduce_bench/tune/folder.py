"""The folder that `tune` writes, and the env.sh in it."""

import os
import re
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from allreduce_bench.errors import BadInput
from allreduce_bench.results.files import Lock, check_writable, make_output_folder, replace_file
from allreduce_bench.text import one_line
from allreduce_bench.tune.libraries import LIBRARIES

_FIRST_LINE = "# Written by allreduce-bench tune. Source it before you launch.\n"
_TUNABLE = re.compile("|".join(library.variable_pattern for library in LIBRARIES))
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
    """Return the tunable variables that are set now, by an earlier env.sh or by the user."""
    return {name: value for name, value in os.environ.items() if _TUNABLE.fullmatch(name)}


def _old_rule_variables(settings: Mapping[str, str]) -> list[str]:
    """Return the variables with which release 0.1 turned on a file of rules."""
    return [
        variable
        for name, companions in _RULES_VARIABLES.items()
        if _RULES_FILE.search(settings.get(name, ""))
        for variable in (name, *companions)
        if variable in settings
    ]


class TuningFolder:
    """The --out folder. It refuses any change that would lose a setting that its env.sh holds."""

    def __init__(self, path: Path) -> None:
        self.path, self.script = path.absolute(), path / "env.sh"
        self._exports: dict[str, str] = {}  # those of the existing env.sh, still shell-quoted
        self._unset: list[str] = []  # release 0.1's variables, if this shell had them

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Make the folder, and keep any other `tune` out of it during the block."""
        make_output_folder(self.script.parent)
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
        """Read any existing env.sh. Refuse it if it is not ours, or has not been sourced."""
        self._exports = {}
        if self.script.exists():
            script = os.fsdecode(self.script.read_bytes())
            if _FIRST_LINE.strip() not in script:
                raise BadInput(
                    f"{self.script} was not written by tune, and was left as it is. Choose another "
                    "--out"
                )
            self._exports = dict(_EXPORT.findall(script))
        for name in self._exports_to_keep():
            if name not in os.environ or shlex.quote(os.environ[name]) != self._exports[name]:
                raise BadInput(
                    f"{self.script} holds settings that this shell lacks, and they would be lost. "
                    "Source it to build on them, or remove it, or choose another --out"
                )

    def drop_old_rules(self) -> bool:
        """Unset release 0.1's variables here. Return whether this shell or env.sh had any."""
        self._unset = _old_rule_variables(os.environ)
        for name in self._unset:
            del os.environ[name]
        return bool(self._unset or _old_rule_variables(self._exports))

    def refuse_if_script_sets(self, unsafe: Collection[str]) -> None:
        """Refuse to go on if env.sh sets any of these variables, as the new one would not."""
        if lost := [name for name in self._exports_to_keep() if name in unsafe]:
            raise BadInput(
                f"{self.script} sets {', '.join(lost)}, which gives wrong results for some legal "
                "MPI programs. Pass --builtin-ops-only to build on it. To start afresh, remove "
                "the file and tune in a shell that has not sourced it"
            )

    def write_script(
        self, settings: Mapping[str, str], comments: Sequence[str], last_lines: Sequence[str]
    ) -> None:
        """Replace env.sh. One that has release 0.1's rules is kept as env.sh.old."""
        self.read_script()  # On a disk without locks, another tune may have written it meanwhile.
        lines = [f"# {one_line(comment)}" for comment in comments]
        old_rules = _old_rule_variables(self._exports)
        lines += [f"unset {name}" for name in self._unset or old_rules]
        lines += [f"export {name}={shlex.quote(value)}" for name, value in sorted(settings.items())]
        text = _FIRST_LINE + "".join(f"{line}\n" for line in (*lines, *last_lines))
        if old_rules:
            replace_file(self.path / "env.sh.old", self.script.read_bytes())
        replace_file(self.script, os.fsencode(text))

    def _exports_to_keep(self) -> list[str]:
        dropped = _old_rule_variables(self._exports)
        return [n for n in self._exports if _TUNABLE.fullmatch(n) and n not in dropped]
