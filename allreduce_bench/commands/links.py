"""The `links` command, which measures every pair of hosts or judges a saved file."""

from argparse import Namespace
from collections.abc import Callable, Sequence

from allreduce_bench.analysis.links.saved_runs import SavedLinkRuns
from allreduce_bench.backends import registry
from allreduce_bench.commands.saved import collecting_findings, load_results
from allreduce_bench.errors import BadInput, Default
from allreduce_bench.host.facts import port_speeds_gb_s
from allreduce_bench.job import Job, Run
from allreduce_bench.measure.link_survey import LinkSurvey
from allreduce_bench.results.files import check_image_path
from allreduce_bench.results.findings import Finding, exit_code_of
from allreduce_bench.results.rows import LinkRow
from allreduce_bench.units import GIB, counted, format_bytes, parse_bytes


class Links(Job):
    """The job that surveys the links between hosts."""

    command = ("allreduce_bench", "links")
    row_type = LinkRow

    def __init__(self, args: Namespace) -> None:
        super().__init__(args)
        self._tolerance = args.tolerance / 100
        self._link_gb_s = args.link_rate
        self._backend = args.backend and registry.parse_backend_for_pairs(args.backend)
        self.thread_level = registry.min_thread_level([self._backend] if self._backend else [])
        self.uses_gpus = registry.may_use_gpus([self._backend] if self._backend else [])
        self._size = None if isinstance(args.size, Default) else parse_bytes(args.size)
        if self._size and self._size > GIB:
            raise BadInput(f"--size {args.size} is above the limit of 1G. Give a smaller one")

    def check_ranks(self, ranks: int) -> None:
        if ranks < 2:
            raise BadInput("links are between ranks. Use -np 2 or more")

    def run(self, run: Run) -> None:
        backend = self._backend and registry.resolve_torch_alias([self._backend], run.world)[0]
        speeds = {} if self._link_gb_s else port_speeds_gb_s(run.world.facts)
        survey = LinkSurvey(
            run.world, self._size, backend, self._tolerance, self._link_gb_s, speeds
        )
        how = f"{format_bytes(survey.size_bytes)} messages over {survey.backend}"
        run.say(f"# links: {run.describe()}; {how}")
        findings = survey.measure(run.say)
        if run.world.rank == 0:
            run.facts |= {"link_gb_s": self._link_gb_s, "link_speeds_gb_s": speeds}
            run.record(*survey.rows(run.id))
            run.report(*findings)
            for line in (*survey.matrix.lines(), *map(str, findings)):
                run.say(line)

    @classmethod
    def run_directly(cls, args: Namespace, argv: Sequence[str]) -> int | None:
        """Judge the file given by --from, with no ranks. Return None if there is no such flag."""
        if not args.saved:
            return None
        with collecting_findings("links", args) as (findings, say):
            job = cls(args)
            if args.csv or args.backend:
                raise BadInput("--from measures nothing. Drop --csv and --backend")
            if args.plot:
                check_image_path(args.plot)
            saved = load_results([args.saved])
            runs = SavedLinkRuns(saved.rows, job._tolerance, job._link_gb_s, saved.environments)
            if not runs.current:
                raise BadInput(f"{args.saved} holds no links rows. Give a file from `links --csv`")
            findings += _print_verdicts(runs, say)
            if args.plot:
                from allreduce_bench.analysis.report.plots import save_plot

                save_plot(saved.rows, args.plot)
        return exit_code_of(findings)


def _print_verdicts(runs: SavedLinkRuns, say: Callable[[str], None]) -> list[Finding]:
    """Print the matrix and findings of each current run, then those of earlier runs. Return all."""
    of_earlier = list(runs.judge_earlier())
    if runs.replaced_count:
        say(f"# Later runs replace {counted(runs.replaced_count, 'earlier run')}")
    of_current, failed = [], []
    for run, matrix, findings in runs.judge_current():
        say("\n".join([f"# Run {run.run_id}", *matrix.lines(), *map(str, findings)]))
        of_current += findings
        failed += [run.run_id] if exit_code_of(findings) else []
    for finding in sorted(of_earlier, key=lambda finding: finding.fails):  # the worst last
        say(str(finding))
    if failed and len(runs.current) > 1:
        say(f"FAILED: {len(failed)} of {len(runs.current)} runs ({', '.join(failed)})")
    return of_current + of_earlier
