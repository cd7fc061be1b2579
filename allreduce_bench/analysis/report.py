"""One self-contained HTML page."""

import io
from base64 import b64encode
from collections.abc import Sequence

from jinja2 import Environment, PackageLoader

from allreduce_bench.analysis.advice import Advice, Question
from allreduce_bench.analysis.environment import facts_of
from allreduce_bench.analysis.highlights import faults, highlights
from allreduce_bench.analysis.plots import Panel, panels, render
from allreduce_bench.analysis.summary import summary_tables
from allreduce_bench.results.reading import Results
from allreduce_bench.version import VERSION

_MOST_TABLE_ROWS = 2000


def report_html(results: Results, sources: Sequence[str], question: Question) -> str:
    rows = results.rows
    templates = Environment(
        loader=PackageLoader("allreduce_bench.analysis"), autoescape=True, trim_blocks=True
    )
    return templates.get_template("report.html.j2").render(
        version=VERSION,
        sources=sources,
        faults=faults(results),
        findings=highlights(rows) + results.warnings[:10],
        plots=[(panel.title, _as_svg(panel)) for panel in panels(rows)],
        advice=Advice(rows, question).tables(),
        tables=summary_tables(rows),
        most_rows=_MOST_TABLE_ROWS,
        environment=facts_of(results),
    )


def _as_svg(panel: Panel) -> str:
    picture = io.BytesIO()
    render([panel], picture, "svg")
    return b64encode(picture.getvalue()).decode()
