"""The `links` command, which measures pairs of hosts or judges a saved file."""

from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import replace

from allreduce_bench.analysis.links.imported import links_of_imported_pairs
from allreduce_bench.analysis.links.load import uplink_lines
from allreduce_bench.analysis.links.saved_runs import SavedLinkRuns
from allreduce_bench.analysis.links.table import console_lines
from allreduce_bench.analysis.links.verdict import LinkStandard
from allreduce_bench.backends import registry
from allreduce_bench.commands.link_stage import LinkStage, record_links
from allreduce_bench.commands.rail_launches import launch_on_every_rail, untested_rails
from allreduce_bench.commands.saved import collecting_findings, load_results, warn
from allreduce_bench.errors import BadInput, Default
from allreduce_bench.job import Job, Run
from allreduce_bench.job.console import Console
from allreduce_bench.job.launch import LaunchSettings
from allreduce_bench.job.topology import share_topology, topology_of
from allreduce_bench.measure.links.rails import is_named
from allreduce_bench.measure.watch import HostWatch
from allreduce_bench.results.files import check_image_path
from allreduce_bench.results.findings import Finding, Strictness, exit_code_of
from allreduce_bench.results.recording import Recorder
from allreduce_bench.results.rows import LinkRow
from allreduce_bench.units import GIB, counted, parse_bytes
from allreduce_bench.world import Launcher


class Links(Job):
    """The job that surveys the links between hosts."""

    command = ("allreduce_bench", "links")
    row_type = LinkRow

    def __init__(self, args: Namespace) -> None:
        super().__init__(args)
        standard = LinkStandard(args.tolerance / 100)
        self._backend = args.backend and registry.parse_backend_for_pairs(args.backend)
        self.thread_level = registry.min_thread_level([self._backend] if self._backend else [])
        self.uses_gpus = registry.may_use_gpus([self._backend] if self._backend else [])
        self._size = None if isinstance(args.size, Default) else parse_bytes(args.size)
        if self._size and self._size > GIB:
            raise BadInput(f"--size {args.size} is above the limit of 1G. Give a smaller one")
        stage = LinkStage.from_args(args, standard, Strictness.NORMAL)
        self._stage = stage.with_options(self._backend, self._size)

    def check_ranks(self, ranks: int) -> None:
        if ranks < 2:
            raise BadInput("links are between ranks. Use -np 2 or more")

    def launch_ranks(
        self, words: Sequence[str], settings: LaunchSettings, console: Console, files: Recorder
    ) -> int:
        share_topology(self._stage.topology_file)
        exit_code, lines = launch_on_every_rail(words, settings, console, files, self._stage)
        for line in lines:
            console.say(line)
        return exit_code

    def before_joining(self, launcher: Launcher) -> None:
        self._stage.pin_libraries()

    def run(self, run: Run) -> None:
        backend = self._backend and registry.resolve_torch_alias([self._backend], run.world)[0]
        stage = self._stage.with_options(backend, self._size)
        survey = stage.prepare(run)
        run.say(f"# links: {run.describe()}; {survey.describe()}")
        watch = HostWatch(run.world, survey.is_on_gpus, run.console.warn)
        findings = watch.review("the survey", stage.measure(run, survey), survey.fabric)
        watch.stop()
        run.add_facts({"link_gb_s": stage.options.standard.link_gb_s})
        record_links(run, survey, findings)
        if run.console.supervised and untested_rails(findings):
            return  # The launching process prints the results, once it has tried those rails.
        if fabric := survey.fabric:
            for line in (*console_lines(fabric.tables), *uplink_lines(fabric.uplinks)):
                run.say(line)
        for finding in findings:
            run.say(str(finding))

    @classmethod
    def run_directly(cls, args: Namespace, argv: Sequence[str]) -> int | None:
        """Judge the file given by --from, with no ranks. Return None if there is no such flag."""
        if not args.saved:
            return None
        with collecting_findings("links", args) as (findings, say):
            standard = cls(args)._stage.options.standard
            if args.csv or args.backend or args.pairs:
                raise BadInput("--from measures nothing. Drop --csv, --backend and --pairs")
            if args.plot:
                check_image_path(args.plot)
            saved = load_results([args.saved])
            links = [row for row in saved.rows if isinstance(row, LinkRow)]
            links = links or links_of_imported_pairs(saved.rows)
            if args.topology and links:
                hosts = [*{host for row in links for host in (row.src, row.dst)}]
                standard = replace(standard, topology=topology_of(hosts, args.topology, warn))
            links = _of_rails(links, standard.rails) if standard.rails else links
            runs = SavedLinkRuns(links, standard, saved.environments)
            if not runs.current:
                raise BadInput(
                    f"{args.saved} holds no links rows. Give a file from `links --csv`, "
                    "or from `import` of nccl-tests on several pairs of hosts"
                )
            findings += _print_verdicts(runs, say)
            if args.plot:
                from allreduce_bench.analysis.report.plots import save_plot

                save_plot(links, args.plot)
        return exit_code_of(findings)


def _of_rails(links: Sequence[LinkRow], wanted: Sequence[str]) -> list[LinkRow]:
    rails = {row.rail or "" for row in links}
    for name in wanted:
        if not any(is_named(rail, [name]) for rail in rails):
            known = ", ".join(sorted(filter(None, rails)))
            remedy = f"Give --rails some of these: {known}" if known else "Drop --rails"
            raise BadInput(f"the file has no rows of rail {name}. {remedy}")
    chosen = {rail for rail in rails if is_named(rail, wanted)}
    return [row for row in links if row.rail in chosen]


def _print_verdicts(runs: SavedLinkRuns, say: Callable[[str], None]) -> list[Finding]:
    """Print the rates and findings of each current run, then those of earlier runs. Return all."""
    of_earlier = list(runs.judge_earlier())
    if runs.replaced_count:
        say(f"# Later runs replace {counted(runs.replaced_count, 'earlier run')}")
    of_current, failed = [], []
    for run, tables, findings in runs.judge_current():
        say("\n".join([f"# Run {run.run_id}", *console_lines(tables), *map(str, findings)]))
        of_current += findings
        failed += [run.run_id] if exit_code_of(findings) else []
    for finding in sorted(of_earlier, key=lambda finding: finding.fails):  # the worst last
        say(str(finding))
    if failed and len(runs.current) > 1:
        say(f"FAILED: {len(failed)} of {len(runs.current)} runs ({', '.join(failed)})")
    return of_current + of_earlier
