"""The `doctor` command."""

from collections.abc import Sequence

from allreduce_bench import native
from allreduce_bench.backends import registry
from allreduce_bench.cli.options import Parser, add_launch_options
from allreduce_bench.errors import EXIT_BAD_INPUT, EXIT_FAULT_FOUND, EXIT_OK, BadInput
from allreduce_bench.frameworks import loading
from allreduce_bench.frameworks.mpi_library import library_name, library_path
from allreduce_bench.job import Job, Run, run_job
from allreduce_bench.job.diagnosis import diagnose
from allreduce_bench.job.mpirun import Mpirun
from allreduce_bench.measure.probe import probe
from allreduce_bench.world import detect_launcher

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
        if world.thread_level:
            run.say(f"# MPI library: {library_path()}")
        versions = world.facts[0].versions
        run.say("# " + ", ".join(f"{name} {versions[name]}" for name in versions if name != "mpi"))
        findings = diagnose(world.facts, self.wants_all_cores)
        findings += filter(None, [world.first_problem(None if native.AVAILABLE else _NO_EXTENSION)])
        for finding in findings:
            run.say(f"warning: {finding}")
        if not findings:
            run.say("No warnings about the set-up")
        exit_code = EXIT_OK
        for name in registry.BACKENDS:
            row, problem = probe(name, world, run.id)
            if row is None:
                run.say(f"{name:11}cannot run: {problem}")
            elif row.status == "ok":
                run.say(f"{name:11}works, on the {str(row.device).upper()}")
            else:
                run.say(f"{name:11}{row.status}: {row.note}")
            if row and row.status == "wrong":
                exit_code = EXIT_FAULT_FOUND
        return exit_code


def main(argv: Sequence[str]) -> int:
    if detect_launcher():
        return run_job(Doctor, argv)
    Doctor.parser().parse_args(argv)
    try:
        library_name()
        _ = Mpirun().program
    except BadInput as error:
        print(f"No backend can be tried: {error}")
        for problem in dict.fromkeys([loading.tensorflow_missing(), loading.horovod_missing()]):
            if problem:
                print(f"Also: {problem}")
        return EXIT_BAD_INPUT
    return run_job(Doctor, argv)
