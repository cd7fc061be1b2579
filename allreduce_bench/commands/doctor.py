"""The `doctor` command."""

from argparse import Namespace
from collections.abc import Sequence

from allreduce_bench import native
from allreduce_bench.backends import registry
from allreduce_bench.commands.saved import collecting_findings
from allreduce_bench.errors import EXIT_BAD_INPUT, BadInput
from allreduce_bench.frameworks import loading
from allreduce_bench.frameworks.loading import torch_missing
from allreduce_bench.frameworks.mpi_library import library_name, library_path
from allreduce_bench.job import Job, Run
from allreduce_bench.job.diagnosis import diagnose, setup_warning
from allreduce_bench.job.launch import can_start_ranks
from allreduce_bench.job.mpirun import Mpirun
from allreduce_bench.measure.availability import try_backend
from allreduce_bench.results.findings import Finding
from allreduce_bench.world import detect_launcher

_NO_EXTENSION = "the C extension is not built, so times include Python and `cpu` is slower"


class Doctor(Job):
    """Prints the warnings about the set-up, and tries a checked all-reduce on every backend."""

    command = ("allreduce_bench", "doctor")
    uses_all_cores = True
    warns_at_start = False
    prefers_threads = registry.needs_threads(None)

    def run(self, run: Run) -> None:
        world = run.world
        run.say(f"# doctor: {run.describe()}")
        if world.thread_level:
            run.say(f"# MPI library: {library_path()}")
        versions = world.facts[0].versions
        run.say("# " + ", ".join(f"{name} {versions[name]}" for name in versions if name != "mpi"))
        warnings = diagnose(world.facts, self.uses_all_cores, world.thread_level)
        if problem := world.first_problem(None if native.AVAILABLE else _NO_EXTENSION):
            remedy = "Install a C compiler and Python's headers, then reinstall"
            warnings.append(setup_warning("C extension", problem, remedy))
        if world.size == 1:
            message = "one rank communicates nothing, so no transport is tried"
            warnings.append(setup_warning("ranks", message, "Use -np 2 or more"))
        run.report(*warnings)
        for warning in warnings:
            run.say(f"warning: {warning}")
        if not warnings:
            run.say("No warnings about the set-up")
        registry.load_torch_first(registry.BACKENDS)
        for name in registry.BACKENDS:
            outcome, finding = try_backend(name, world, run.id)
            run.say(f"{name:12}{outcome}")
            if finding:
                run.report(finding)
        run.print_libraries()
        for finding in run.findings:
            if finding.fails:
                run.say(f"{finding.status.upper()}: {finding.message}")

    @classmethod
    def run_directly(cls, args: Namespace, argv: Sequence[str]) -> int | None:
        """Print what is missing, if no ranks can be started here."""
        if detect_launcher() or can_start_ranks():
            return None
        try:
            library_name()
            _ = Mpirun().program  # This raises if there is no mpirun.
        except BadInput as error:
            with collecting_findings("doctor", args) as (findings, say):
                findings.append(Finding("backend", "unknown", f"No backend can be tried: {error}"))
                say(str(findings[0]))
                missing = [loading.tensorflow_missing(), loading.horovod_missing(), torch_missing()]
                for problem in filter(None, dict.fromkeys(missing)):
                    say(f"Also: {problem}")
            return EXIT_BAD_INPUT
        return None
