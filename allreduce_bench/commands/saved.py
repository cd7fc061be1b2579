"""Reading saved results and writing findings, for the commands that start no ranks."""

import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from allreduce_bench.analysis.series import wrong_rows
from allreduce_bench.errors import BadInput
from allreduce_bench.results.finding_files import FORMATS, FindingFiles
from allreduce_bench.results.findings import Finding
from allreduce_bench.results.older_rows import recover_parameters
from allreduce_bench.results.reading import Results, read_results
from allreduce_bench.results.recording import Outputs
from allreduce_bench.results.renaming import rename_hosts
from allreduce_bench.results.rows import BenchmarkRow, SampleRow

_MAX_WARNINGS = 10


def warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)


def load_results(paths: Iterable[Path]) -> Results:
    """Read result files and print their warnings. A file of samples is refused."""
    results = read_results(paths)
    for message in results.warnings[:_MAX_WARNINGS]:
        warn(message)
    if len(results.warnings) > _MAX_WARNINGS:
        warn(f"and {len(results.warnings) - _MAX_WARNINGS} more like these")
    if all(isinstance(row, SampleRow) for row in results.rows):
        raise BadInput("this is a --samples file. Give the file written by --csv")
    recover_parameters(results)
    rename_hosts(results, like=results)
    return results


def latest_campaigns(results: Results) -> Results:
    """Return the latest campaign of each case, and say what that leaves out.

    Earlier wrong results stay, so that nothing that has ever been wrong is recommended.
    """
    from allreduce_bench.analysis.campaigns import SavedCampaigns  # This loads scipy.

    campaigns = SavedCampaigns(results)
    latest = campaigns.latest()
    latest.rows += wrong_rows(campaigns.earlier_rows(), BenchmarkRow)
    if note := campaigns.omission_note():
        print(f"# {note}", file=sys.stderr)
        latest.warnings = [f"{note}.", *latest.warnings]
    return latest


@contextmanager
def collecting_findings(
    command: str, args: Namespace
) -> Iterator[tuple[list[Finding], Callable[[str], None]]]:
    """Yield a list to add findings to and a print function, then write the findings' files."""
    outputs = Outputs.from_args(args)
    files = FindingFiles(command, outputs.paths(*FORMATS), sys.stdout.write)
    with files.collecting() as findings:
        yield findings, partial(print, file=sys.stderr if outputs.takes_stdout else sys.stdout)
        sys.stdout.flush()  # A failure to write the output must show in the findings.
