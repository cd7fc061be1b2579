"""The `links` command."""

from argparse import Namespace
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

from allreduce_bench.analysis.slow_links import DEFAULT_TOLERANCE, LinkMatrix, Verdict, matrices
from allreduce_bench.cli.options import Parser, add_launch_options, add_output_options, whole_number
from allreduce_bench.cli.saved import load
from allreduce_bench.errors import EXIT_FAULT_FOUND, EXIT_OK, BadInput
from allreduce_bench.job.base import Job, Run
from allreduce_bench.job.launching import run_job
from allreduce_bench.measure.links import LinkMeter, Pair, all_pairs_in_rounds, in_rounds
from allreduce_bench.results.rows import LinkRow
from allreduce_bench.units import GIB, format_bytes, parse_bytes
from allreduce_bench.world.base import SharedRefusal

_SECOND_LOOKS = 2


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
        self._size = parse_bytes(args.size)
        if self._size > GIB:
            raise BadInput(f"--size {args.size} is above the limit of 1G. Give a smaller one")

    def check_ranks(self, ranks: int) -> None:
        if ranks < 2:
            raise BadInput("links are between ranks. Use -np 2 or more")

    def run(self, run: Run) -> int:
        world = run.world
        if world.comm is None:
            raise SharedRefusal(
                "links needs MPI, which `horovodrun --gloo` lacks. Leave out --gloo"
            )
        if shortfall := world.memory_shortfall(self._size):
            raise SharedRefusal(f"links {shortfall}. Lower --size")
        if world.host_count > 1:
            members = {host: rank for rank, host in reversed(list(enumerate(world.hosts)))}
            members = dict(sorted(members.items(), key=lambda member: member[1]))
        else:
            members = {f"{host}:{rank}": rank for rank, host in enumerate(world.hosts)}
        run.say(f"# links: {run.describe()}; {format_bytes(self._size)} messages")
        matrix = LinkMatrix.empty(list(members) if world.rank == 0 else [])
        meter = LinkMeter(world, list(members.values()), self._size)
        self._measure(run, meter, matrix, all_pairs_in_rounds(len(members)))
        for _ in range(_SECOND_LOOKS):
            suspects = world.broadcast(
                self._verdict(matrix).slow_pairs() if world.rank == 0 else []
            )
            if suspects:
                run.say(f"# Measuring {len(suspects)} suspect pairs again")
                # Alone, if there is time, so that a pair is not blamed for its neighbours' traffic.
                alone = len(suspects) <= 2 * len(members)
                self._measure(
                    run,
                    meter,
                    matrix,
                    [[pair] for pair in suspects] if alone else in_rounds(suspects),
                )
        if world.rank != 0:
            return EXIT_OK
        run.record(*self._rows(matrix, run.id))
        return self.judge(matrix, run.say)

    def _measure(
        self, run: Run, meter: LinkMeter, matrix: LinkMatrix, rounds: Iterable[list[Pair]]
    ) -> None:
        readings = []
        for index, pairs in enumerate(rounds, 1):
            run.world.progress.enter(f"round {index}", "links")
            readings += meter.measure_round(pairs)
        for sent in run.world.gather(readings):
            for source, destination, latency_us, gb_s in sent:
                at = source, destination
                matrix.gb_s[at] = np.fmax(matrix.gb_s[at], gb_s)
                matrix.latency_us[at] = np.fmin(matrix.latency_us[at], latency_us)

    def _rows(self, matrix: LinkMatrix, run_id: str) -> list[LinkRow]:
        gb_s, latency_us = matrix.gb_s.tolist(), matrix.latency_us.tolist()
        return [
            LinkRow(
                run_id=run_id,
                src=src,
                dst=dst,
                size_bytes=self._size,
                latency_us=latency_us[a][b],
                gb_s=gb_s[a][b],
            )
            for a, src in enumerate(matrix.names)
            for b, dst in enumerate(matrix.names)
            if a != b
        ]

    def _verdict(self, matrix: LinkMatrix) -> Verdict:
        return Verdict(matrix, self.args.tolerance / 100)

    def judge(self, matrix: LinkMatrix, say: Callable[[str], None]) -> int:
        findings = self._verdict(matrix).findings()
        healthy = (
            "No slow node or link"
            if len(matrix.names) > 2
            else "One pair has none to be judged against"
        )
        for line in (*matrix.lines(), *(findings or [healthy])):
            say(line)
        return EXIT_FAULT_FOUND if findings else EXIT_OK


def main(argv: Sequence[str]) -> int:
    if not any(word.partition("=")[0] == "--from" for word in argv):
        return run_job(Links, argv)
    job = Links(Links.parser().parse_args(argv))
    if job.args.csv:
        raise BadInput("--from measures nothing, so there is nothing for --csv. Drop one")
    job.check_outputs()
    rows = load([job.args.saved]).rows
    exit_codes = []
    for run_id, matrix in matrices(rows).items():
        print(f"# Run {run_id}")
        exit_codes.append(job.judge(matrix, print))
    if not exit_codes:
        raise BadInput(
            f"{job.args.saved} holds no links rows. Give a file written by `links --csv`"
        )
    if job.args.plot:
        job.draw(rows)
    return max(exit_codes)
