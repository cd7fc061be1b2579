"""The `links` command."""

from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from allreduce_bench.analysis.slow_links import DEFAULT_TOLERANCE, LinkMatrix, Verdict, matrices
from allreduce_bench.cli.judging import judging
from allreduce_bench.cli.options import Parser, add_launch_options, add_output_options, whole_number
from allreduce_bench.cli.saved import load
from allreduce_bench.errors import BadInput
from allreduce_bench.job import Job, Run, run_job
from allreduce_bench.measure.link_survey import LinkSurvey
from allreduce_bench.results.files import check_picture
from allreduce_bench.results.findings import Finding, exit_code_of
from allreduce_bench.results.rows import LinkRow
from allreduce_bench.units import GIB, format_bytes, parse_bytes


class Links(Job):
    command = ("allreduce_bench", "links")
    row_type = LinkRow

    @staticmethod
    def parser() -> Parser:
        parser = Parser(
            "allreduce-bench links",
            "Measure every pair of hosts (of ranks, on one host). Exit 1 for a slow node or link.",
        )
        add = parser.add_argument
        add("--size", default="8M", help="of each bandwidth message (default: 8M)")
        add(
            "--tolerance",
            type=whole_number(1, 99),
            default=round(DEFAULT_TOLERANCE * 100),
            metavar="PERCENT",
            help="how far below the usual bandwidth is slow (default: %(default)s)",
        )
        add(
            "--from",
            dest="saved",
            type=Path,
            metavar="CSV",
            help="judge saved rows; measure nothing",
        )
        add_launch_options(parser, repeats=False)
        add_output_options(parser, benchmark=False)
        return parser

    def __init__(self, args: Namespace) -> None:
        super().__init__(args)
        self._tolerance = args.tolerance / 100
        self._size = parse_bytes(args.size)
        if self._size > GIB:
            raise BadInput(f"--size {args.size} is above the limit of 1G. Give a smaller one")

    def check_ranks(self, ranks: int) -> None:
        if ranks < 2:
            raise BadInput("links are between ranks. Use -np 2 or more")

    def run(self, run: Run) -> None:
        survey = LinkSurvey(run.world, self._size)
        run.say(f"# links: {run.describe()}; {format_bytes(self._size)} messages")
        if run.world.why_no_mpi("") and any(rank.rdma_ports for rank in run.world.facts):
            message = "without MPI the links are measured over TCP, not over the hosts' RDMA ports"
            remedy = "Start it with mpirun, or measure with --backend torch-nccl and --split"
            run.warn(Finding("links", "unknown", message, remedy, "RDMA", tolerated=True))
        survey.measure(self._tolerance, run.say)
        if run.world.rank == 0:
            run.record(*survey.rows(run.id))
            run.report(*self.judge(survey.matrix, run.say))

    def judge(self, matrix: LinkMatrix, say: Callable[[str], None]) -> list[Finding]:
        findings = Verdict(matrix, self._tolerance).findings()
        for line in (*matrix.lines(), *map(str, findings)):
            say(line)
        return findings


def main(argv: Sequence[str]) -> int:
    if not any(word.partition("=")[0] == "--from" for word in argv):
        return run_job(Links, argv)
    args = Links.parser().parse_args(argv)
    with judging("links", args) as (findings, say):
        job = Links(args)
        if args.csv:
            raise BadInput("--from measures nothing, so there is nothing for --csv. Drop one")
        if args.plot:
            check_picture(args.plot)
        rows = load([args.saved]).rows
        for run_id, matrix in matrices(rows).items():
            say(f"# Run {run_id}")
            findings += [replace(found, subject=run_id) for found in job.judge(matrix, say)]
        if not findings:
            raise BadInput(
                f"{args.saved} holds no links rows. Give a file written by `links --csv`"
            )
        if args.plot:
            from allreduce_bench.analysis.plots import save_plot

            save_plot(rows, args.plot)
    return exit_code_of(findings)
