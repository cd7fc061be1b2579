"""Starting a job with mpirun."""

import os
import re
import shlex
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from allreduce_bench.errors import BadInput
from allreduce_bench.frameworks.mpi_library import INSTALL_MPI, find_program
from allreduce_bench.host import variables
from allreduce_bench.job.hostfile import format_hostfile
from allreduce_bench.job.launch_command import LaunchCommand, LostRank, Reports

_VARIABLE_LIST = "mca_base_env_list"
_RULE = re.compile(r"-{50,}|={50,}")
_LOST_RANK = re.compile(
    r"(?:process rank|=\s+RANK) (?P<rank>\d+) (?:with )?PID|=\s+PID (?P<pid>\d+) RUNNING AT"
)
_SIGNAL = re.compile(r"signal:? (\d+)", re.IGNORECASE)


def find_mpirun() -> str | None:
    return find_program("mpirun", "mpiexec")


class _BoxedReports(Reports):
    _is_in_a_box = False

    def take(self, line: str, is_stdout: bool) -> bool:
        if _RULE.fullmatch(line):
            self._is_in_a_box = not self._is_in_a_box
        elif not ((self._is_in_a_box and not is_stdout) or line.startswith("=   ")):
            return False
        self.lines.append(line)
        return True

    @property
    def has_taken_over_stdout(self) -> bool:
        return any("BAD TERMINATION" in line for line in self.lines)

    def lost_rank(self, ranks_by_pid: Mapping[int, int]) -> LostRank | None:
        text = "\n".join(self.lines)
        lost, cause = _LOST_RANK.findall(text), _SIGNAL.search(text)
        if len(lost) != 1:  # Intel MPI lists the ranks that it killed itself just the same
            return None
        rank = int(lost[0][0]) if lost[0][0] else ranks_by_pid.get(int(lost[0][1]))
        return None if rank is None else LostRank(rank, cause[1] if cause else None)


@dataclass(frozen=True)
class Mpirun(LaunchCommand):
    name = "mpirun"
    reports = _BoxedReports

    extra_arguments: Sequence[str] = ()
    oversubscribe: bool = False
    bind: bool = True

    @cached_property
    def program(self) -> str:
        if found := find_mpirun():
            return found
        raise BadInput(f"there is no mpirun beside Python or on PATH. {INSTALL_MPI}")

    @cached_property
    def _version(self) -> str:
        answer = subprocess.run([self.program, "--version"], capture_output=True, text=True)
        return answer.stdout + answer.stderr

    @property
    def is_open_mpi(self) -> bool:
        return any(name in self._version for name in ("Open MPI", "OpenRTE"))

    def check_slots(self, ranks: int) -> None:
        if not self.hosts:
            return
        slots = sum(host.slots for host in self.hosts)
        asked = self.oversubscribe or any("oversubscribe" in a for a in self.extra_arguments)
        if ranks > slots and not asked:
            raise BadInput(
                f"-np {ranks} is more than the {slots} slots of the hosts given. Lower -np, add "
                "hosts or slots, or pass --oversubscribe"
            )

    def command(self, ranks: int, program: Sequence[str], folder: Path) -> list[str]:
        words = [self.program, "-np", str(ranks)]
        if self.hosts:
            hostfile = folder / "hostfile"
            dialect = "openmpi" if self.is_open_mpi else "mpich"
            hostfile.write_text(format_hostfile(self.hosts, dialect))
            # Under -f, Intel MPI ignores the slots.
            words += ["--hostfile" if self.is_open_mpi else "-machinefile", str(hostfile)]
        if self.is_open_mpi:
            return [
                *words,
                *self._open_mpi_arguments(ranks),
                *self._forwarding_arguments(),
                *program,
            ]
        return [*words, *self.extra_arguments, *program]

    def forwarding_commands(self, names: Iterable[str]) -> list[str]:
        """Open MPI passes on only its own variables, unless others are in its list."""
        others = sorted(name for name in names if not name.startswith("OMPI_"))
        if not (self.is_open_mpi and others):
            return []
        name, delimiter = _VARIABLE_LIST, self._delimiter
        if not self._sites_list and re.search(r"\) [1-4]\.", self._version):
            # Before 5.0 that list would make mpirun refuse -x. The list for files' -x does not.
            name, delimiter = f"{_VARIABLE_LIST}_internal", ";"
        # The variable hides what Open MPI's files list, so it must repeat that.
        added = delimiter.join(filter(None, [self._in_files.get(name), *others]))
        variable = f"OMPI_MCA_{name}"
        return [f'export {variable}="${{{variable}:+${variable}{delimiter}}}"{shlex.quote(added)}']

    def environment(self) -> dict[str, str]:
        environment = super().environment()
        if self.is_open_mpi and self._sites_list:
            environment[f"OMPI_MCA_{_VARIABLE_LIST}"] = self._with_ours(self._sites_list)
        return environment

    @property
    def _sites_list(self) -> str:
        """Variables to forward, from any of Open MPI's files or the environment."""
        return self._parameter(_VARIABLE_LIST)

    @property
    def _delimiter(self) -> str:
        return self._parameter(f"{_VARIABLE_LIST}_delimiter") or ";"

    def _parameter(self, name: str) -> str:
        return os.environ.get(f"OMPI_MCA_{name}", self._in_files.get(name, ""))

    @cached_property
    def _in_files(self) -> dict[str, str]:
        """Return what Open MPI's own files say about the variables to forward."""
        ompi_info = Path(self.program).with_name("ompi_info")
        if not ompi_info.exists():
            return {}
        command = [str(ompi_info), "--param", "mca", "base", "-l", "9", "--internal", "--parsable"]
        clean = {name: value for name, value in os.environ.items() if _VARIABLE_LIST not in name}
        listed = subprocess.run(command, capture_output=True, text=True, env=clean).stdout
        pattern = rf':param:({_VARIABLE_LIST}\w*):value:"?(.*?)"?$'
        return dict(re.findall(pattern, listed, re.MULTILINE))

    def _forwarded(self) -> list[str]:
        return variables.forwarded(super().environment())

    def _with_ours(self, given: str) -> str:
        delimiter = self._delimiter
        overridden = {"", *self.settings}
        theirs = [one for one in given.split(delimiter) if one.partition("=")[0] not in overridden]
        named = {entry.partition("=")[0] for entry in theirs}
        ours = [name for name in self._forwarded() if name not in named]
        return delimiter.join([*theirs, *ours])

    def _forwarding_arguments(self) -> list[str]:
        """The user's arguments, with ours. Open MPI aborts if given both -x and a list."""
        words = list(self.extra_arguments)
        if _VARIABLE_LIST in words[:-1]:
            value = words.index(_VARIABLE_LIST) + 1
            words[value] = self._with_ours(words[value])
        elif not self._sites_list:
            words[:0] = [word for name in self._forwarded() for word in ("-x", name)]
        return words

    def _open_mpi_arguments(self, ranks: int) -> list[str]:
        words = ["--allow-run-as-root"] if os.geteuid() == 0 else []
        given = " ".join(self.extra_arguments)
        if "oversubscribe" not in given and (self.oversubscribe or not self.hosts):
            words.append("--oversubscribe")
        # mpirun's own binding ignores a taskset, and fails when ranks outnumber cores.
        cores = len(os.sched_getaffinity(0))
        is_confined = not self.hosts and (cores < (os.cpu_count() or 1) or ranks > cores)
        if "bind-to" not in given and (is_confined or not self.bind):
            words += ["--bind-to", "none"]
        return words
