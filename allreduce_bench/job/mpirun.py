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
from allreduce_bench.job.launch_command import LaunchCommand, LauncherMessages, LostRank
from allreduce_bench.units import counted

_ENV_LIST = "mca_base_env_list"  # Open MPI's list of the variables to forward to the ranks
_BOX_BORDER = re.compile(r"-{50,}|={50,}")
_LOST_RANK = re.compile(
    r"(?:process rank|=\s+RANK) (?P<rank>\d+) (?:with )?PID|=\s+PID (?P<pid>\d+) RUNNING AT"
)
_SIGNAL = re.compile(r"signal:? (\d+)", re.IGNORECASE)


def find_mpirun() -> str | None:
    return find_program("mpirun", "mpiexec")


class _MpirunMessages(LauncherMessages):
    """The messages that Open MPI, MPICH and Intel MPI print between lines of `-` or `=`."""

    _is_in_box = False

    def capture(self, line: str, is_stdout: bool) -> bool:
        if _BOX_BORDER.fullmatch(line):
            self._is_in_box = not self._is_in_box
        elif not ((self._is_in_box and not is_stdout) or line.startswith("=   ")):
            return False
        self.lines.append(line)
        self.is_writing_to_stdout |= "BAD TERMINATION" in line
        return True

    def lost_rank(self, ranks_by_pid: Mapping[int, int]) -> LostRank | None:
        text = "\n".join(self.lines)
        lost, signal = _LOST_RANK.findall(text), _SIGNAL.search(text)
        if len(lost) != 1:  # Intel MPI also lists the ranks that it killed itself.
            return None
        rank = int(lost[0][0]) if lost[0][0] else ranks_by_pid.get(int(lost[0][1]))
        return None if rank is None else LostRank(rank, signal[1] if signal else None)


@dataclass(frozen=True)
class Mpirun(LaunchCommand):
    name = "mpirun"
    messages_type = _MpirunMessages

    extra_arguments: Sequence[str] = ()  # from --mpi-args
    oversubscribe: bool = False
    bind: bool = True  # whether mpirun may bind each rank to cores

    @cached_property
    def program(self) -> str:
        """The path of mpirun or mpiexec."""
        if found := find_mpirun():
            return found
        raise BadInput(f"there is no mpirun beside Python or on PATH. {INSTALL_MPI}")

    @cached_property
    def _version_text(self) -> str:
        result = subprocess.run([self.program, "--version"], capture_output=True, text=True)
        return result.stdout + result.stderr

    @property
    def is_open_mpi(self) -> bool:
        return any(name in self._version_text for name in ("Open MPI", "OpenRTE"))

    def check_slots(self, ranks: int) -> None:
        is_allowed = self.oversubscribe or "oversubscribe" in " ".join(self.extra_arguments)
        if self.hosts and ranks > self.slots and not is_allowed:
            raise BadInput(
                f"-np {ranks} is more than the {counted(self.slots, 'slot')} of the hosts given. "
                "Lower -np, add hosts or slots, or pass --oversubscribe"
            )

    def command(self, ranks: int, program: Sequence[str], folder: Path) -> list[str]:
        command = [self.program, "-np", str(ranks)]
        if self.hosts:
            hostfile = folder / "hostfile"
            dialect = "openmpi" if self.is_open_mpi else "mpich"
            hostfile.write_text(format_hostfile(self.hosts, dialect))
            # With -f instead of -machinefile, Intel MPI ignores the slots.
            command += ["--hostfile" if self.is_open_mpi else "-machinefile", str(hostfile)]
        if not self.is_open_mpi:
            return [*command, *self.extra_arguments, *program]
        return [*command, *self._open_mpi_flags(ranks), *self._extended_mpi_args(), *program]

    def forwarding_commands(self, names: Iterable[str]) -> list[str]:
        # Open MPI forwards its own variables, and others only if they are in its list.
        others = sorted(name for name in names if not name.startswith("OMPI_"))
        if not (self.is_open_mpi and others):
            return []
        name, delimiter = _ENV_LIST, self._env_list_delimiter
        if not self._mca_parameter(_ENV_LIST) and re.search(r"\) [1-4]\.", self._version_text):
            # Before 5.0, setting that list makes mpirun refuse -x. The internal list, which holds
            # the -x lines of Open MPI's configuration files, does not.
            name, delimiter = f"{_ENV_LIST}_internal", ";"
        # The variable overrides the list in the configuration files, so it must repeat that list.
        added = delimiter.join(filter(None, [self._configured_parameters.get(name), *others]))
        variable = f"OMPI_MCA_{name}"
        return [f'export {variable}="${{{variable}:+${variable}{delimiter}}}"{shlex.quote(added)}']

    def environment(self) -> dict[str, str]:
        environment = super().environment()
        if self.is_open_mpi and (env_list := self._mca_parameter(_ENV_LIST)):
            environment[f"OMPI_MCA_{_ENV_LIST}"] = self._extend_env_list(env_list)
        return environment

    @property
    def _env_list_delimiter(self) -> str:
        return self._mca_parameter(f"{_ENV_LIST}_delimiter") or ";"

    def _mca_parameter(self, name: str) -> str:
        """Return an MCA parameter's value from the environment, or else from Open MPI's files."""
        return os.environ.get(f"OMPI_MCA_{name}", self._configured_parameters.get(name, ""))

    @cached_property
    def _configured_parameters(self) -> dict[str, str]:
        """The `mca_base_env_list*` parameters, as Open MPI's configuration files set them."""
        ompi_info = Path(self.program).with_name("ompi_info")
        if not ompi_info.exists():
            return {}
        command = [str(ompi_info), "--param", "mca", "base", "-l", "9", "--internal", "--parsable"]
        env = {name: value for name, value in os.environ.items() if _ENV_LIST not in name}
        output = subprocess.run(command, capture_output=True, text=True, env=env).stdout
        return dict(re.findall(rf':param:({_ENV_LIST}\w*):value:"?(.*?)"?$', output, re.MULTILINE))

    def _names_to_forward(self) -> list[str]:
        return variables.forwarded(super().environment())

    def _extend_env_list(self, env_list: str) -> str:
        """Add the variables that we forward to the list, and drop the entries that we override."""
        delimiter, overridden = self._env_list_delimiter, {"", *self.variables}
        kept = [one for one in env_list.split(delimiter) if one.partition("=")[0] not in overridden]
        listed = {entry.partition("=")[0] for entry in kept}
        return delimiter.join(kept + [one for one in self._names_to_forward() if one not in listed])

    def _extended_mpi_args(self) -> list[str]:
        """Return --mpi-args, extended to forward our variables in its env list or else with -x."""
        arguments = list(self.extra_arguments)
        if _ENV_LIST in arguments[:-1]:
            index = arguments.index(_ENV_LIST) + 1
            arguments[index] = self._extend_env_list(arguments[index])
        elif not self._mca_parameter(_ENV_LIST):  # Open MPI aborts if it gets both -x and a list.
            arguments[:0] = [word for name in self._names_to_forward() for word in ("-x", name)]
        return arguments

    def _open_mpi_flags(self, ranks: int) -> list[str]:
        """Return the flags for running as root, oversubscription and binding."""
        flags = ["--allow-run-as-root"] if os.geteuid() == 0 else []
        given = " ".join(self.extra_arguments)
        if "oversubscribe" not in given and (self.oversubscribe or not self.hosts):
            flags.append("--oversubscribe")
        # mpirun's own binding ignores a taskset, and fails when ranks outnumber cores.
        cores = len(os.sched_getaffinity(0))
        is_confined = not self.hosts and (cores < (os.cpu_count() or 1) or ranks > cores)
        if "bind-to" not in given and (is_confined or not self.bind):
            flags += ["--bind-to", "none"]
        return flags
