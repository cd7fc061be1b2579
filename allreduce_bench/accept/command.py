"""The `accept` command."""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace

from allreduce_bench.accept.checks import Checks, Request
from allreduce_bench.accept.folder import AcceptanceFolder
from allreduce_bench.accept.reach import PATIENCE_SECONDS, reachable
from allreduce_bench.backends import registry
from allreduce_bench.errors import EXIT_BAD_INPUT, BadInput
from allreduce_bench.job import Job, Run
from allreduce_bench.job.console import Console
from allreduce_bench.job.launch import (
    LaunchSettings,
    choose_launch_command,
    collecting,
    launch,
    user_console,
)
from allreduce_bench.job.launch_command import LaunchCommand
from allreduce_bench.job.watchdog import DEFAULT_TIMEOUT
from allreduce_bench.results.finding_files import unfinished
from allreduce_bench.results.findings import Finding, exit_code_of
from allreduce_bench.results.recording import Outputs
from allreduce_bench.units import counted
from allreduce_bench.world import detect_launcher


class Accept(Job):
    command = ("allreduce_bench", "accept")
    warns_at_start = False

    @classmethod
    def open_files(cls, args: Namespace, console: Console) -> AcceptanceFolder:
        outputs = Outputs.from_args(args)
        console.stdout_is_taken = outputs.takes_stdout
        return AcceptanceFolder(args.out, args.baseline, outputs, console.write_stdout)

    def __init__(self, args: Namespace) -> None:
        super().__init__(args)
        backend = args.backend and registry.parse_backend_for_pairs(args.backend)
        self.thread_level = registry.least_thread_level([backend] if backend else [])
        self.request = Request(backend, args.link_rate, args.duration)

    @classmethod
    def run_directly(cls, args: Namespace, argv: Sequence[str]) -> int | None:
        if detect_launcher() or args.supervised:
            return None
        with user_console(args) as console:
            return _accept(args, argv, console)

    def run(self, run: Run) -> None:
        # Under another launcher, rank 0 does what the launching process would.
        folder = run.recorder if isinstance(run.recorder, AcceptanceFolder) else None
        run.world.run_or_fail_all(folder.read_baseline if folder else lambda: None)
        if folder:
            run.say(f"# {run.world.launcher.name} has started every host")
        Checks(run, self.request).run_all()
        if folder:
            run.world.progress.enter("the report", "", slow=True)
            run.report(
                *folder.conclusions(bool(self.request.burn_in_seconds), run.world.host_count)
            )
            folder.publish(run.say)


def _accept(args: Namespace, argv: Sequence[str], console: Console) -> int:
    folder = Accept.open_files(args, console)
    with collecting(folder.verdicts, console) as findings:
        folder.read_baseline()
        job = Accept(args)
        launch_command = choose_launch_command(job.launch_options, console, Accept)
        if args.np and (launch_command.hosts or args.np[1:]):
            raise BadInput("accept uses every slot of its hosts. Give -np once, and without hosts")
        try:
            exit_code = _launch(job, launch_command, argv, folder, console)
        except KeyboardInterrupt:
            findings.append(unfinished("it was interrupted"))
            folder.publish(console.say)
            console.flush()
            raise
        if exit_code != EXIT_BAD_INPUT:
            hosts = len(launch_command.hosts) or 1
            folder.add_findings(folder.conclusions(bool(args.duration), hosts))
            folder.publish(console.say)
    return exit_code if exit_code > 1 else exit_code_of(findings)


def _launch(
    job: Accept,
    launch_command: LaunchCommand,
    argv: Sequence[str],
    folder: AcceptanceFolder,
    console: Console,
) -> int:
    timeout = job.launch_options.timeout
    if len(launch_command.hosts) > 1:
        console.say(f"# Which of {counted(len(launch_command.hosts), 'host')} answer")
        hosts, findings = reachable(
            launch_command, min(timeout or PATIENCE_SECONDS, DEFAULT_TIMEOUT)
        )
        answered = Finding("reach", "pass", f"All {len(hosts)} hosts answer, and reach each other")
        folder.add_findings(findings or [answered])
        if not hosts:
            return exit_code_of(findings)
        launch_command = replace(launch_command, hosts=hosts)
    ranks = launch_command.slots or (job.launch_options.np or [job.default_ranks])[0]
    how = LaunchSettings(launch_command, ranks, timeout)
    return launch([*job.command, *argv], how, console, folder).exit_code
