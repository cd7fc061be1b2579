"""The `accept` command."""

import signal
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace

from allreduce_bench.accept.checks import AcceptanceChecks
from allreduce_bench.accept.folder import AcceptanceFolder
from allreduce_bench.accept.reach import RESPONSE_SECONDS, reachable_hosts
from allreduce_bench.analysis.links.verdict import LinkStandard
from allreduce_bench.backends import registry
from allreduce_bench.commands.link_stage import LinkStage
from allreduce_bench.commands.rail_launches import launch_on_every_rail
from allreduce_bench.errors import EXIT_BAD_INPUT, EXIT_OK, BadInput
from allreduce_bench.job import Job, Run
from allreduce_bench.job.console import Console
from allreduce_bench.job.launch import (
    LaunchSettings,
    choose_launch_command,
    collect_findings,
    user_console,
)
from allreduce_bench.job.topology import share_topology
from allreduce_bench.job.watchdog import DEFAULT_TIMEOUT
from allreduce_bench.results.findings import Strictness, exit_code_of
from allreduce_bench.results.recording import Outputs
from allreduce_bench.world import Launcher, SharedRefusal, detect_launcher

_QUICK_IS_FOR_ONE_HOST = "--quick checks one host, and would leave the links untested. Drop it"


class Accept(Job):
    command = ("allreduce_bench", "accept")
    warns_at_start = False
    needs_gpus = reports_early_end = True

    @classmethod
    def open_files(cls, args: Namespace, console: Console) -> AcceptanceFolder:
        outputs = Outputs.from_args(args)
        console.stdout_is_taken = outputs.takes_stdout
        return AcceptanceFolder(
            args.out, args.baseline, outputs, console.write_stdout, args.max_drain
        )

    def __init__(self, args: Namespace) -> None:
        super().__init__(args)
        self._backend = args.backend and registry.parse_backend_for_pairs(args.backend)
        self.thread_level = registry.min_thread_level([self._backend] if self._backend else [])
        self.uses_gpus = registry.may_use_gpus([self._backend] if self._backend else None)
        standard = LinkStandard(expects_port_speeds=True)
        links = LinkStage.from_args(args, standard, Strictness.STRICT)
        self._links = links.with_options(None if self._backend == "cpu" else self._backend)
        self._burn_in_seconds, self._is_quick = args.duration, args.quick
        needing_more = (args.duration, args.link_rate, args.rails, args.pairs, args.topology)
        if args.quick and any(needing_more):
            raise BadInput("--quick has no burn-in and no links. Drop it, or the flags for those")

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

    def before_joining(self, launcher: Launcher) -> None:
        self._links.pin_libraries()

    def run(self, run: Run) -> None:
        # Under another launcher, rank 0 has the folder, and does the launching process's work.
        folder = run.recorder if isinstance(run.recorder, AcceptanceFolder) else None
        run.world.run_or_fail_all(folder.read_baseline if folder else lambda: None)
        if self._is_quick and run.world.host_count > 1:
            raise SharedRefusal(_QUICK_IS_FOR_ONE_HOST)
        if folder:
            folder.hosts = [run.world.hosts[leader] for leader in run.world.leaders]
            run.say(f"# {run.world.launcher.name} has started every host")
        checks = AcceptanceChecks(run, self._links, self._backend)
        checks.run_all(self._burn_in_seconds, self._is_quick)
        if folder:
            run.world.progress.enter("the report", "", slow=True)
            run.report(*folder.final_findings(bool(self._burn_in_seconds), run.world.host_count))
            folder.write_report(run.say, has_page=not self._is_quick)

    def _launch_and_report(
        self, argv: Sequence[str], folder: AcceptanceFolder, console: Console
    ) -> int:
        """Run the checks on the hosts that can be reached, and return the launch's exit code."""
        options, exit_code = self.launch_options, EXIT_OK
        command = choose_launch_command(options, console, Accept)
        if options.np and (
            command.hosts[1:] or options.np[1:] or options.hostfile or options.hosts
        ):
            raise BadInput(
                "-np is for one host only, as accept uses every slot of several. Drop it"
            )
        host_count = len(command.hosts) or 1
        if self._is_quick and host_count > 1:
            raise BadInput(_QUICK_IS_FOR_ONE_HOST)
        folder.hosts = [host.name for host in command.hosts] * (host_count > 1)
        try:
            if host_count > 1:
                share_topology(self._links.topology_file)
                console.say(f"# Checking which of {host_count} hosts respond")
                seconds = min(options.timeout or RESPONSE_SECONDS, DEFAULT_TIMEOUT)
                hosts, findings = reachable_hosts(command, seconds)
                folder.add_findings(findings)
                command = replace(command, hosts=hosts)
            if command.hosts or host_count == 1:
                ranks = options.np[0] if options.np else command.slots or self.default_ranks()
                settings = LaunchSettings(command, ranks, options.timeout)
                words = [*self.command, *argv]
                exit_code, _ = launch_on_every_rail(words, settings, console, folder, self._links)
            if exit_code != EXIT_BAD_INPUT:
                folder.add_findings(folder.final_findings(bool(self._burn_in_seconds), host_count))
                folder.write_report(console.say, has_page=not self._is_quick)
        except KeyboardInterrupt:
            for number in (signal.SIGINT, signal.SIGTERM):  # A scheduler may send several.
                signal.signal(number, signal.SIG_IGN)
            folder.end_early("it was interrupted, or reached a time limit", console.say)
            console.flush()
            raise
        return exit_code
