"""The `report` and `fit` commands, which advise from a cost model of saved sweeps."""

import sys
from argparse import Namespace

from allreduce_bench.analysis.advice import Advice, TrainingScenario
from allreduce_bench.analysis.cost_model import MIN_SIZES
from allreduce_bench.analysis.report.findings import report_findings
from allreduce_bench.cases.dtypes import choose_dtype
from allreduce_bench.commands.saved import latest_campaigns, load_results
from allreduce_bench.commands.workload import read_model_tensors
from allreduce_bench.errors import EXIT_OK, BadInput
from allreduce_bench.results.files import check_writable, replace_file


def report(args: Namespace) -> int:
    """Write the HTML report. The exit code is 0 whatever its verdict."""
    from allreduce_bench.analysis.report.page import ReportPage  # This loads matplotlib.

    if args.output.suffix.lower() not in (".html", ".htm"):
        raise BadInput(f"the HTML report would overwrite {args.output}. End the name in .html")
    check_writable(args.output)
    scenario = _scenario_from(args)
    results, sources = load_results(args.csv), [path.name for path in args.csv]
    findings = report_findings(results, args.link_rate)
    latest = latest_campaigns(results)
    advice = Advice(latest.rows, scenario).tables()
    page = ReportPage(latest, findings, results.rows, sources, advice, args.link_rate)
    replace_file(args.output, page.html(args.title).encode(errors="replace"))
    print(f"Wrote {args.output}")
    return EXIT_OK


def fit(args: Namespace) -> int:
    """Print the cost model's tables."""
    scenario = _scenario_from(args)
    tables = Advice(latest_campaigns(load_results(args.csv)).rows, scenario).tables()
    if not tables:
        raise BadInput(
            f"a fit needs a sweep of {MIN_SIZES} sizes or more on 2 ranks or more. Measure one "
            "with: python -m allreduce_bench --csv FILE"
        )
    print("\n\n".join("\n".join(table.lines()) for table in tables))
    return EXIT_OK


def _scenario_from(args: Namespace) -> TrainingScenario:
    dtype = choose_dtype(args.dtype)
    model = read_model_tensors(args.model, lambda note: print(f"# {note}", file=sys.stderr))
    cluster = args.link_gb_s, args.latency_us, args.compute_ms, args.device_memory
    return TrainingScenario(*model, dtype, *cluster)
