"""The `links` command."""

from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import replace

from allreduce_bench.analysis.links.current import CurrentLinks
from allreduce_bench.analysis.links.matrix import LinkMatrix
from allreduce_bench.analysis.links.verdict import LinkVerdict
from allreduce_bench.backends import registry
from allreduce_bench.commands.saved import judging, load
from allreduce_bench.errors import BadInput
from allreduce_bench.job import Job, Run
from allreduce_bench.measure.link_survey import LinkSurvey
from allreduce_bench.results.files import check_picture
from allreduce_bench.results.findings import Finding, exit_code_of
from allreduce_bench.results.rows import LinkRow
from allreduce_bench.units import GIB, counted, format_bytes, parse_bytes


class Links(Job):
    command = ("allreduce_bench", "links")
    row_type = LinkRow

    def __init__(self, args: Namespace) -> None:
        super().__init__(args)
        self._tolerance = args.tolerance / 100
        self._link_gb_s = args.link_rate
        self._backend = args.backend and registry.parse_backend_for_pairs(args.backend)
        self.thread_level = registry.least_thread_level([self._backend] if self._backend else [])
        self._size = parse_bytes(args.size)
        if self._size > GIB:
            raise BadInput(f"--size {args.size} is above the limit of 1G. Give a smaller one")

    def check_ranks(self, ranks: int) -> None:
        if ranks < 2:
            raise BadInput("links are between ranks. Use -np 2 or more")

    def run(self, run: Run) -> None:
        backend = self._backend and registry.resolved([self._backend], run.world)[0]
        survey = LinkSurvey(run.world, self._size, backend, self._tolerance, self._link_gb_s)
        how = f"{format_bytes(self._size)} messages over {survey.backend}"
        run.say(f"# links: {run.describe()}; {how}")
        findings = survey.measure(run.say)
        if run.world.rank == 0:
            run.facts["link_gb_s"] = self._link_gb_s
            run.record(*survey.rows(run.id))
            run.report(*findings)
            _show(survey.matrix, findings, run.say)

    @classmethod
    def run_directly(cls, args: Namespace, argv: Sequence[str]) -> int | None:
        if not args.saved:
            return None
        with judging("links", args) as (findings, say):
            job = cls(args)
            if args.csv or args.backend:
                raise BadInput(
                    "--from measures nothing, so --csv and --backend cannot apply. Drop them"
                )
            if args.plot:
                check_picture(args.plot)
            rows = load([args.saved]).rows
            current = CurrentLinks(rows)
            if not current.runs:
                raise BadInput(
                    f"{args.saved} holds no links rows. Give a file written by `links --csv`"
                )
            findings += job.judge_saved(current, say)
            if args.plot:
                from allreduce_bench.analysis.report.plots import save_plot

                save_plot(rows, args.plot)
        return exit_code_of(findings)

    def judge_saved(self, current: CurrentLinks, say: Callable[[str], None]) -> list[Finding]:
        left_out = list(current.left_out(self._tolerance, self._link_gb_s))
        if current.earlier:
            say(f"# Later runs replace {counted(current.earlier, 'earlier run')}")
        findings: list[Finding] = []
        failed = []
        for run in current.runs:
            say(f"# Run {run.run_id}")
            matrix = run.matrix()
            found = LinkVerdict(matrix, self._tolerance, self._link_gb_s).findings()
            _show(matrix, found, say)
            findings += [replace(finding, subject=run.run_id) for finding in found]
            failed += [run.run_id] if exit_code_of(found) else []
        for finding in sorted(left_out, key=lambda finding: finding.fails):  # the worst last
            say(str(finding))
        if failed and len(current.runs) > 1:
            say(f"FAILED: {len(failed)} of {len(current.runs)} runs ({', '.join(failed)})")
        return [*findings, *left_out]


def _show(matrix: LinkMatrix, findings: Sequence[Finding], say: Callable[[str], None]) -> None:
    for line in (*matrix.lines(), *map(str, findings)):
        say(line)
