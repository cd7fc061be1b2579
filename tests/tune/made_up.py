"""A made-up cluster, whose times follow from the variables that a launch is given."""

import json
import os
import random
import subprocess
import sys
from types import SimpleNamespace

from allreduce_bench.job.mpirun import Mpirun
from allreduce_bench.tune.folder import TuningFolder
from allreduce_bench.tune.goals import WHOLE_WORKLOAD, sweep
from allreduce_bench.tune.trials import TrialResult
from allreduce_bench.tune.tuning import Tuning

SIZES = [1 << power for power in range(8, 24)]


class MadeUpTrials:
    """`slowdown(settings, size, is_proof)` is a time over the default's, or how the launch ends."""

    def __init__(
        self, slowdown, seed=0, noise=0.03, seconds=1000, nonconforming=(), launch_command=None
    ):
        self._slowdown, self._random, self._noise = slowdown, random.Random(seed), noise
        self._seconds, self._nonconforming = seconds, nonconforming
        self.launch_command = launch_command or SimpleNamespace(forwarding_commands=lambda _: [])
        self.out, self.findings = "", []

    def seconds_left(self):
        return self._seconds

    def say(self, line=""):
        self.out += line + "\n"

    log_progress = say

    def run(self, goal, settings, time_limit=None, to_beat=None, label=None):
        if "tune-check" in goal.arguments:
            is_wrong = settings.items() & self._nonconforming
            return TrialResult({}, 0, 2, "a wrong sum") if is_wrong else TrialResult({}, 0)
        self._seconds -= 1
        sizes = [WHOLE_WORKLOAD] if goal.is_workload else map(int, goal.arguments[-1].split(","))
        given, times = {**os.environ, **settings, "collective": goal.name}, {}
        for size in sizes:
            factor = self._slowdown(given, size, bool(label))
            if isinstance(factor, TrialResult):
                return factor
            times[size] = (50 + size / 100) * factor * self._random.lognormvariate(0, self._noise)
        return TrialResult(times, 1)


def tuned(path, make_library, launches, goals=None, whole=None, builtin_ops_only=False):
    """Tunes into the folder as the command does, and returns the launches with what they said."""
    folder = TuningFolder(path)
    launches.script = folder.script
    with folder.locked():
        folder.read_script()
        folder.drop_old_rules()
        tuning = Tuning(make_library(), launches, folder, launches.findings, builtin_ops_only)
        tuning.run(goals or [sweep("allreduce", SIZES)], whole)
    return launches


def mpirun_of(programs):
    mpirun = Mpirun()
    vars(mpirun)["program"] = str(programs / "mpirun")
    return mpirun


def sourced(script, before=()):
    """The variables that a shell has after it has sourced the script."""
    program = "import json, os; print(json.dumps(dict(os.environ)))"
    shell = ["sh", "-c", '. "$0" && exec "$1" -c "$2"', script, sys.executable, program]
    env = {"PATH": os.defpath, **dict(before)}
    found = json.loads(subprocess.run(shell, capture_output=True, check=True, env=env).stdout)
    return {n: v for n, v in found.items() if n.startswith(("OMPI_", "I_MPI_", "MALLOC_", "UCX_"))}
