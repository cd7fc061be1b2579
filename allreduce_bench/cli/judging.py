"""The output of a command that judges without starting ranks."""

import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from allreduce_bench.results.finding_files import FORMATS, FindingFiles
from allreduce_bench.results.findings import Finding
from allreduce_bench.results.recording import Outputs


@contextmanager
def judging(command: str, args: Namespace) -> Iterator[tuple[list[Finding], Callable[[str], None]]]:
    """Gives a list for the findings, and a function that prints a line."""
    outputs = Outputs.from_args(args)
    files = FindingFiles(command, outputs.paths(*FORMATS), sys.stdout.write)
    with files.collecting() as findings:
        yield findings, partial(print, file=sys.stderr if outputs.takes_stdout else sys.stdout)
        sys.stdout.flush()  # output that is lost must show in the findings
