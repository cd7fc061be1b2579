"""The `accept` command."""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace

from allreduce_bench.accept.checks import AcceptanceChecks
from allreduce_bench.accept.folder import AcceptanceFolder
from allreduce_bench.accept.reach import RESPONSE_SECONDS, reachable_hosts
from allreduce_bench.backends import registry
from allreduce_bench.errors import EXIT_BAD_INPUT, EXIT_OK, BadInput
from allreduce_bench.job import Job, Run
from allreduce_bench.job.console import Console
from allreduce_bench.job.launch import (
    LaunchSettings,
    choose_launch_command,
    collect_findings,
    launch,
    user_console,
)
from allreduce_bench.job.watchdog import DEFAULT_TIMEOUT
from allreduce_bench.results.finding_files import unfinished_finding
from allreduce_bench.results.findings import exit_code_of
from allreduce_bench.results.recording import Outputs
from allreduce_bench.world import detect_launcher


class Accept(Job):
    command = ("allreduce_bench", "accept")
    warns_at_start = False
    needs_gpus = True

    @classmethod
    def open_files(cls, args: Namespace, console: Console) -> AcceptanceFolder:
        outputs = Outputs.from_args(args)
        console.stdout_is_taken = outputs.takes_stdout
        return AcceptanceFolder(args.out, args.baseline, outputs, console.write_stdout)

    def __init__(self, args: Namespace) -> None:
        super().__init__(args)
        self._backend = args.backend and registry.parse_backend_for_pairs(args.backend)
        self.thread_level = registry.min_thread_level([self._backend] if self._backend else [])
        self.uses_gpus = registry.may_use_gpus([self._backend] if self._backend else None)
        self._link_gb_s, self._burn_in_seconds = args.link_rate, args.duration

    @classmethod
    def run_directly(cls, args: Namespace, argv: Sequence[str]) -> int | None:
        """Launch the ranks and write the report, unless this process is itself a rank."""
        if detect_launcher() or args.supervised:
            return None
        with user_console(args) as console:
            folder = cls.open_files(args, console)
            with collect_findings(folder.verdicts, console) as findings:
                folder.read_baseline()
                exit_code = cls(args)._launch_and_report(argv, folder, console)
        return exit_code if exit_code > 1 else exit_code_of(findings)

    def run(self, run: Run) -> None:
        # Under another launcher, rank 0 has the folder, and does the launching process's work.
        folder = run.recorder if isinstance(run.recorder, AcceptanceFolder) else None
        run.world.run_or_fail_all(folder.read_baseline if folder else lambda: None)
        if folder:
            run.say(f"# {run.world.launcher.name} has started every host")
        AcceptanceChecks(run, self._link_gb_s, self._burn_in_seconds).run_all(self._backend)
        if folder:
            run.world.progress.enter("the report", "", slow=True)
            run.report(*folder.final_findings(bool(self._burn_in_seconds), run.world.host_count))
            folder.write_report(run.say)

    def _launch_and_report(
        self, argv: Sequence[str], folder: AcceptanceFolder, console: Console
    ) -> int:
        """Run the checks on the hosts that can be reached, and return the launch's exit code."""
        options, exit_code = self.launch_options, EXIT_OK
        command = choose_launch_command(options, console, Accept)
        if options.np and (command.hosts or options.np[1:]):
            raise BadInput("accept uses every slot of its hosts. Give -np once, and without hosts")
        host_count = len(command.hosts) or 1
        try:
            if host_count > 1:
                console.say(f"# Checking which of {host_count} hosts respond")
                seconds = min(options.timeout or RESPONSE_SECONDS, DEFAULT_TIMEOUT)
                hosts, findings = reachable_hosts(command, seconds)
                folder.add_findings(findings)
                command = replace(command, hosts=hosts)
            if command.hosts or host_count == 1:
                ranks = command.slots or (options.np or [self.default_ranks()])[0]
                settings = LaunchSettings(command, ranks, options.timeout)
                exit_code = launch([*self.command, *argv], settings, console, folder).exit_code
        except KeyboardInterrupt:
            folder.verdicts.findings.append(unfinished_finding("it was interrupted"))
            folder.write_report(console.say)
            console.flush()
            raise
        if exit_code != EXIT_BAD_INPUT:
            folder.add_findings(folder.final_findings(bool(self._burn_in_seconds), host_count))
            folder.write_report(console.say)
        return exit_code
