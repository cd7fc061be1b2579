"""A World whose ranks are threads of the test's own process, and jobs run on it."""

import threading
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import asdict, replace
from functools import cache
from pkgutil import resolve_name

import numpy as np

from allreduce_bench.cli.main import BENCHMARK, COMMANDS
from allreduce_bench.host import own_facts
from allreduce_bench.job import Run
from allreduce_bench.results.cells import format_cell
from allreduce_bench.results.findings import exit_code_of
from allreduce_bench.world import Launcher, SharedRefusal, World
from allreduce_bench.world.progress import Progress
from model_bench.cli import TRAIN
from tests.support.running import Finished, words

THREADS = Launcher(
    "threads", own_backend="tests.support.backends:Honest", how_to_get_mpi="Use mpirun"
)


class Meeting:
    def __init__(self, size, every=None):
        self.barrier = threading.Barrier(size, timeout=60)
        self.values = [None] * size
        self.every = [] if every is None else every
        self.every.append(self)

    def __deepcopy__(self, memo):
        return self


class ThreadWorld(World):
    def __init__(self, rank, meeting, facts, progress, parent=None):
        self._meeting = meeting
        super().__init__(rank, len(meeting.values), THREADS, facts, progress, parent)

    def barrier(self):
        self.count_arrival()
        self._meeting.barrier.wait()

    def allgather(self, value):
        self._meeting.values[self.rank] = value
        self.barrier()
        values = deepcopy(self._meeting.values)
        self.barrier()
        return values

    def broadcast_array(self, values):
        values[:] = self.broadcast(values)

    def split(self, color):
        members = [rank for rank, other in enumerate(self.allgather(color)) if other == color]
        own = Meeting(len(members), self._meeting.every) if members[0] == self.rank else None
        meeting = self.allgather(own)[members[0]]
        if color is None:
            return None
        facts = self.facts[self.rank]
        return ThreadWorld(members.index(self.rank), meeting, facts, self.progress, self)

    def close(self):
        pass


@cache
def facts_on(host, **changes):
    """A host with a machine and 64 cores to itself."""
    cores = frozenset(range(64))
    place = {
        "host": host,
        "hostname": host,
        "host_id": host,
        "machine": host,
        "cpu_quota": float("inf"),
        "addresses": {},
    }
    return replace(own_facts("threads"), cores=cores, launcher_cores=cores, **place | changes)


def on_threads(ranks, work):
    """What `work(world)` returns on each rank. `ranks`: a number, or each one's host or facts."""
    places = ["here"] * ranks if isinstance(ranks, int) else ranks
    facts = [facts_on(place) if isinstance(place, str) else place for place in places]
    meeting = Meeting(len(facts))

    def live(rank):
        try:
            with np.errstate(over="ignore", invalid="ignore"):
                return work(ThreadWorld(rank, meeting, facts[rank], Progress()))
        except SharedRefusal:
            raise
        except BaseException:
            for each in meeting.every:
                each.barrier.abort()
            raise

    with ThreadPoolExecutor(len(facts)) as pool:
        futures = [pool.submit(live, rank) for rank in range(len(facts))]
    for future in futures:
        if not isinstance(future.exception(), threading.BrokenBarrierError):
            future.result()
    return [future.result() for future in futures]


class KeptConsole:
    supervised = False

    def __init__(self):
        self.out = self.err = ""

    def say(self, line=""):
        self.out += line + "\n"

    def write_stdout(self, text):
        self.out += text

    def say_on_stderr(self, line):
        self.err += line + "\n"

    def warn(self, message):
        self.say_on_stderr(f"warning: {message}")

    def error(self, message, exit_code):
        self.say_on_stderr(f"error: {message}")

    def status(self, text):
        pass

    def send_event(self, kind, **details):
        pass


def parsed(job_type, arguments):
    names = [f"{kind.__module__}:{kind.__name__}" for kind in job_type.__mro__]
    (command,) = (one for one in (BENCHMARK, TRAIN, *COMMANDS.values()) if one.code in names)
    return resolve_name(command.parser)().parse_args(words(arguments))


def run_in(world, job_type, arguments):
    """One rank's part in a job, in a world that has already been joined."""
    args, console = parsed(job_type, arguments), KeptConsole()
    job, files = job_type(args), job_type.open_files(args, console) if world.rank == 0 else None
    run = Run("r1", world, console, files, bool(job.outputs.samples))
    try:
        job.run(run)
        code = exit_code_of(run.findings)
    except SharedRefusal as refusal:
        code = 2
        console.error(refusal, code)
    rows = files.rows if files else []
    if files:
        files.verdicts.end()
    cells = [{name: format_cell(value) for name, value in row.cells().items()} for row in rows]
    findings = [asdict(found) | {"message": found.message} for found in run.findings]
    return Finished(code, console.out, console.err, cells, findings)


def job_on_threads(job_type, arguments, ranks=2):
    return on_threads(ranks, lambda world: run_in(world, job_type, arguments))[0]
