"""What the process that holds the rows does once the ranks have ended."""

from collections.abc import Mapping, Sequence

from allreduce_bench.errors import BadInput
from allreduce_bench.job.console import Console
from allreduce_bench.results.recording import ResultFiles


def draw_plot(files: ResultFiles, console: Console) -> None:
    """Draw --plot. Having nothing to draw does not hide how the run ended."""
    if not (files.outputs.plot and files.rows):
        return
    from allreduce_bench.analysis.report.plots import save_plot

    try:
        save_plot(files.rows, files.outputs.plot)
    except BadInput as error:
        console.warn(f"no plot: {error}")


def print_summary(files: ResultFiles, console: Console) -> None:
    from allreduce_bench.analysis.summary import summary_lines

    for line in ["", *summary_lines(files.rows)]:
        console.say(line)


def print_best_settings(
    files: ResultFiles, by_run: Mapping[str, str], names: Sequence[str], console: Console
) -> None:
    from allreduce_bench.analysis.varied import best_settings

    for line in ["", *best_settings(files.rows, by_run, names).lines()]:
        console.say(line)
