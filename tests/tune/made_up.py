"""A made-up cluster, whose times follow from the variables that a launch is given."""

import json
import os
import random
import subprocess
import sys

from allreduce_bench.job.mpirun import Mpirun
from allreduce_bench.tune.folder import TuningFolder
from allreduce_bench.tune.goals import WHOLE, sweep
from allreduce_bench.tune.launches import Outcome
from allreduce_bench.tune.tuning import Tuning

SIZES = [1 << power for power in range(8, 24)]


class MadeUpLaunches:
    """`slowdown(settings, size, is_proof)` is a time over the default's, or how the launch ends."""

    def __init__(
        self, slowdown, seed=0, noise=0.03, seconds=1000, nonconforming=(), launch_command=None
    ):
        self._slowdown, self._random, self._noise = slowdown, random.Random(seed), noise
        self._seconds, self._nonconforming, self._launch_command = (
            seconds,
            nonconforming,
            launch_command,
        )
        self.out, self.findings = "", []

    def seconds_left(self):
        return self._seconds

    def say(self, line=""):
        self.out += line + "\n"

    show = say

    def nonconformance(self, collective, settings, builtin_ops_only, seconds):
        return "a wrong sum" if settings.items() & self._nonconforming else None

    def forwarding_commands(self, names):
        return self._launch_command.forwarding_commands(names) if self._launch_command else []

    def run(self, goal, settings, seconds=None, to_beat=None, saved_as=None):
        self._seconds -= 1
        sizes = [WHOLE] if goal.is_whole else map(int, goal.arguments[-1].split(","))
        given, times = {**os.environ, **settings, "collective": goal.name}, {}
        for size in sizes:
            factor = self._slowdown(given, size, bool(saved_as))
            if isinstance(factor, Outcome):
                return factor
            times[size] = (50 + size / 100) * factor * self._random.lognormvariate(0, self._noise)
        return Outcome(times, 1)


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
