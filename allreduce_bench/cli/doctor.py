"""The `doctor` command."""

from collections.abc import Sequence

from allreduce_bench import native
from allreduce_bench.backends import registry
from allreduce_bench.cases.case import Case
from allreduce_bench.cli.options import Parser, add_launch_options
from allreduce_bench.errors import EXIT_BAD_INPUT, EXIT_FAULT_FOUND, EXIT_OK, BadInput
from allreduce_bench.frameworks import loading as frameworks
from allreduce_bench.frameworks.mpi_library import library_name, library_path
from allreduce_bench.job.base import Job, Run
from allreduce_bench.job.diagnosis import diagnose
from allreduce_bench.job.launching import run_job
from allreduce_bench.job.mpirun import Mpirun
from allreduce_bench.measure.runner import Runner, running
from allreduce_bench.world.base import SharedRefusal
from allreduce_bench.world.launchers import detect_launcher

_NO_EXTENSION = (
    "the C extension is not built, so times include Python and `cpu` is slower. Install a C "
    "compiler and Python's headers, then reinstall"
)


class Doctor(Job):
    command = ("allreduce_bench", "doctor")
    wants_all_cores = True
    warns_at_start = False
    needs_threads = registry.needs_threads(None)

    @staticmethod
    def parser() -> Parser:
        parser = Parser(
            "allreduce-bench doctor",
            "Try every backend, and look for set-up that would mislead. Exit 1 for a wrong result.",
        )
        add_launch_options(parser, repeats=False)
        return parser

    def run(self, run: Run) -> int:
        world = run.world
        run.say(f"# doctor: {run.describe()}")
        if world.comm is not None:
            run.say(f"# MPI library: {library_path()}")
        versions = world.facts[0].versions
        run.say("# " + ", ".join(f"{name} {versions[name]}" for name in versions if name != "mpi"))
        findings = diagnose(world.facts, self.wants_all_cores)
        findings += filter(None, [world.first_problem(None if native.AVAILABLE else _NO_EXTENSION)])
        for finding in findings:
            run.say(f"warning: {finding}")
        if not findings:
            run.say("No warnings about the set-up")
        outcomes = []
        for name in registry.BACKEND_NAMES:
            outcomes.append(self._try(run, name))
            run.say(f"{name:11}{outcomes[-1]}")
        return EXIT_FAULT_FOUND if any(text.startswith("wrong") for text in outcomes) else EXIT_OK

    def _try(self, run: Run, name: str) -> str:
        run.world.progress.enter("the trial", name, slow=True)
        try:
            if problem := registry.why_missing(name, run.world):
                return f"cannot run: {problem}"
            with running(name, run.world) as backend:
                row = Runner(name, backend, run.world, run.id, 1, 0).measure(Case((1 << 16,))).row
        except SharedRefusal as refusal:
            return f"cannot run: {refusal}"
        return (
            f"works, on the {backend.device.upper()}"
            if row.status == "ok"
            else f"{row.status}: {row.note}"
        )


def main(argv: Sequence[str]) -> int:
    if detect_launcher():
        return run_job(Doctor, argv)
    Doctor.parser().parse_args(argv)
    try:
        library_name()
        _ = Mpirun().program
    except BadInput as error:
        print(f"No backend can be tried: {error}")
        for problem in dict.fromkeys(
            [frameworks.tensorflow_missing(), frameworks.horovod_missing()]
        ):
            if problem:
                print(f"Also: {problem}")
        return EXIT_BAD_INPUT
    return run_job(Doctor, argv)
