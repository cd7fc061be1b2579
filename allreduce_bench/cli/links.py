"""The `links` command."""

from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from allreduce_bench.analysis.links.current import CurrentLinks
from allreduce_bench.analysis.links.matrix import LinkMatrix
from allreduce_bench.analysis.links.verdict import DEFAULT_TOLERANCE, Verdict
from allreduce_bench.backends import registry
from allreduce_bench.cli.judging import judging
from allreduce_bench.cli.options import (
    Parser,
    add_launch_options,
    add_link_rate_option,
    add_output_options,
    whole_number,
)
from allreduce_bench.cli.saved import load
from allreduce_bench.errors import BadInput
from allreduce_bench.job import Job, Run, run_job
from allreduce_bench.measure.link_survey import USUAL_SIZE, LinkSurvey
from allreduce_bench.results.files import check_picture
from allreduce_bench.results.findings import Finding, exit_code_of
from allreduce_bench.results.rows import LinkRow
from allreduce_bench.units import GIB, counted, format_bytes, parse_bytes


class Links(Job):
    command = ("allreduce_bench", "links")
    row_type = LinkRow

    @staticmethod
    def parser() -> Parser:
        parser = Parser(
            "allreduce-bench links",
            "Measure every pair of hosts (of ranks, on one host). Exit 1 for a slow node or link,\n"
            "or a pair with no result.",
        )
        add = parser.add_argument_group("what to measure").add_argument
        add("--size", default=USUAL_SIZE, help="of each bandwidth message (default: %(default)s)")
        add("--backend", help="whose path to test (default: the launcher's own, MPI or Gloo)")
        add = parser.add_argument_group("how to judge it").add_argument
        add_link_rate_option(add, "judge against this, not against the healthy pairs")
        add(
            "--tolerance",
            type=whole_number(1, 99),
            default=round(DEFAULT_TOLERANCE * 100),
            metavar="PERCENT",
            help="how far below the healthy bandwidth is slow (default: %(default)s)",
        )
        add(
            "--from",
            dest="saved",
            type=Path,
            metavar="CSV",
            help="judge the latest saved runs; measure nothing",
        )
        add_launch_options(parser, repeats=False)
        add_output_options(parser, benchmark=False)
        return parser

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

    def judge_saved(self, current: CurrentLinks, say: Callable[[str], None]) -> list[Finding]:
        left_out = list(current.left_out(self._tolerance, self._link_gb_s))
        if current.earlier:
            say(f"# Later runs replace {counted(current.earlier, 'earlier run')}")
        findings: list[Finding] = []
        failed = []
        for run in current.runs:
            say(f"# Run {run.run_id}")
            matrix = run.matrix()
            found = Verdict(matrix, self._tolerance, self._link_gb_s).findings()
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


def main(argv: Sequence[str]) -> int:
    if not any(word.partition("=")[0] == "--from" for word in argv):
        return run_job(Links, argv)
    args = Links.parser().parse_args(argv)
    with judging("links", args) as (findings, say):
        job = Links(args)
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
