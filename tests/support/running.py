"""Running the commands as users do."""

import contextlib
import csv
import io
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from allreduce_bench.cli.main import main

ROOT = Path(__file__).resolve().parents[2]
SUPPORT = ROOT / "tests" / "support"
PROGRAMS = Path(sys.executable).parent
_PYTHONPATH = f"{ROOT}:{SUPPORT / 'hiding'}"
STAND_INS = ROOT / ".venv" / "stand-in"
STAND_IN_GPU = {
    "PYTHONPATH": f"{_PYTHONPATH}:{SUPPORT / 'stand_in' / 'python'}",
    "LD_LIBRARY_PATH": f"{STAND_INS / 'driver'}:{STAND_INS / 'nccl'}",
}

ENVIRONMENT = {
    **os.environ,
    "PATH": f"{PROGRAMS}:{os.environ['PATH']}",
    "PYTHONPATH": _PYTHONPATH,
    # Only the tests need scikit-learn, and Keras would spend seconds of each launch importing it.
    "HIDDEN_MODULES": "sklearn",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    # Spares each launch a second's search for network hardware.
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader,tcp",
}
if "PYTEST_XDIST_WORKER" in os.environ:  # another test's ranks need the cores too
    ENVIRONMENT["OMPI_MCA_mpi_yield_when_idle"] = "1"
ENVIRONMENT.pop("PYTHONDONTWRITEBYTECODE", None)
ON_MPICH = {"PATH": f"{ROOT / '.venv-peers' / 'bin'}:{os.environ['PATH']}"}
ON_INTEL_MPI = {"PATH": f"{ROOT / '.venv-intel' / 'bin'}:{os.environ['PATH']}"}
WITHOUT_MPI = {"PATH": f"{ROOT / '.venv-torch' / 'bin'}:/usr/sbin:/usr/bin:/sbin:/bin"}
may_start = True


@dataclass
class Finished:
    code: int
    out: str
    err: str
    rows: list = field(default_factory=list)
    findings: list = field(default_factory=list)

    def __repr__(self):
        return f"exit {self.code}\n--- stdout\n{self.out}\n--- stderr\n{self.err}"

    def ok(self):
        assert self.code == 0, repr(self)
        return self

    def column(self, name):
        return [row[name] for row in self.rows]

    def error(self, code=2):
        """The one message that the run ended with."""
        errors = [line for line in self.err.splitlines() if line.startswith("error: ")]
        assert (self.code, len(errors)) == (code, 1), repr(self)
        assert "Traceback" not in self.out + self.err, repr(self)
        return errors[0]


def hiding(*modules):
    return {"HIDDEN_MODULES": " ".join(["sklearn", *modules])}


NO_EXTENSION = hiding("allreduce_bench.native._native")


def words(command):
    return shlex.split(command) if isinstance(command, str) else list(map(str, command))


def mpirun(ranks):
    return f"mpirun -np {ranks} --oversubscribe --bind-to none"


def torchrun(ranks):
    return f"torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node {ranks} --no-python"


def read_rows(path):
    return list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []


@contextlib.contextmanager
def started(command, env=None, cwd=ROOT):
    """Whatever happens in the block, the command and its children are gone after it."""
    assert may_start, "mark this test as slow"
    with subprocess.Popen(
        words(command),
        env=ENVIRONMENT | (env or {}),
        cwd=cwd,
        text=True,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        # A suite started in the background has SIGINT ignored, and children would inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                for member in psutil.Process(process.pid).children(recursive=True):
                    with contextlib.suppress(psutil.Error):
                        member.kill()
                process.kill()


def finish(process, seconds=600):
    out, err = process.communicate(timeout=seconds)
    return Finished(process.returncode, out, err)


def run(command, env=None, cwd=ROOT):
    with started(command, env, cwd) as process:
        return finish(process)


def seen_by_each(folder, commands, env=None):
    """Runs the commands of one job, whose ranks each leave a JSON file in `folder`."""
    with contextlib.ExitStack() as stack:
        for process in [stack.enter_context(started(command, env)) for command in commands]:
            finish(process).ok()
    return [json.loads(path.read_text()) for path in sorted(folder.iterdir())]


def run_for_rows(command, env=None):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.csv")
        finished = run([*words(command), "--csv", path], env)
        finished.rows = read_rows(path)
    return finished


def bench(arguments, launcher="", env=None):
    return run_for_rows(f"{launcher} python -m allreduce_bench {arguments}", env)


def train(arguments, launcher="", env=None):
    return run_for_rows(f"{launcher} python -m model_bench {arguments}", env)


def train_together(launcher, runs, env=None):
    """By name, how each of `runs` ended. One is a command line, or that and a name in patches.py.

    TensorFlow's threads, devices and collectives are set once, so by the first.
    """
    pairs = {name: [run, None] if isinstance(run, str) else run for name, run in runs.items()}
    with tempfile.TemporaryDirectory() as folder:
        program = ["python", "-m", "tests.programs.trainings", json.dumps(pairs), f"{folder}/ends"]
        with started([*words(launcher), *program], env) as process:
            finish(process).ok()
        ends = json.loads(Path(folder, "ends").read_text())
    return {name: Finished(**end) for name, end in ends.items()}


def several_runs(folder, launcher, env, *command_lines):
    """How each of the benchmark's command lines ended. Each has the whole launch's output."""
    program = ["python", "-m", "tests.programs.several_runs", folder / "ends", *command_lines]
    out = run([*words(launcher), *program], env).ok().out
    return [Finished(**end | {"out": out}) for end in json.loads((folder / "ends").read_text())]


def compiled(source, path):
    """A library to preload, built against the MPI in use."""
    command = ["mpicc", "-shared", "-fPIC", "-xc", "-", "-o", path]
    subprocess.run(command, input=source, text=True, env=ENVIRONMENT, check=True)
    return path


def in_process(*arguments, entry=main):
    """For commands that start no ranks."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        code = entry(list(map(str, arguments)))
    return Finished(code, out.getvalue(), err.getvalue())


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return found


def ranks_of(process):
    """The processes of a job that we started, by rank."""
    found = {}
    for member in psutil.Process(process.pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            variables = member.environ()
            if rank := variables.get("OMPI_COMM_WORLD_RANK") or variables.get("RANK"):
                found[int(rank)] = member
    return found


def are_gone(processes):
    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(is_gone, processes))
