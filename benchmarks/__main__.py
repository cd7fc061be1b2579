"""Run the comparisons. Exits 1 if a target is missed. Keep the machine otherwise idle."""

import argparse
import sys
from importlib import import_module

from allreduce_bench.host.limits import processor_name
from benchmarks.harness import ROOT
from benchmarks.report import Report, is_missed, publish, save

# Name: module, and the launches that its medians are taken over.
SECTIONS = {
    "in_place": ("library", 21),
    "sweep": ("library", 21),
    "rotated": ("library", 21),
    "others": ("library", 21),
    "shared": ("library", 21),
    "many_ranks": ("many_ranks", 7),
    "instructions": ("many_ranks", 1),
    "alltoallv": ("library", 21),
    "python": ("library", 21),
    "torch": ("library", 21),
    "ddp": ("library", 7),
    "rounding": ("library", 1),
    "link": ("network", 21),
    "rails": ("network", 7),
    "busiest_port": ("network", 5),
    "planted_overlap": ("overlap", 5),
    "plain_overlap": ("overlap", 7),
    "soak": ("soak", 1),
    "plain_c": ("collectives", 21),
    "gradients": ("collectives", 21),
    "halves": ("collectives", 21),
    "growth": ("collectives", 21),
    "accept": ("network", 10),
    "two_rails": ("fabric", 10),
    "simulation": ("fabric", 1),
    "large_report": ("fabric", 3),
    "burn_in": ("one_host", 5),
    "prolog": ("one_host", 5),
    "tune": ("tuning", 21),
    "tune_host": ("tuning", 21),
    "traces": ("tuning", 1),
    "plan_time": ("plan", 5),
    "plan_memory": ("plan", 1),
    "plan_size": ("plan", 3),
    "prediction": ("cost_model", 7),
    "training": ("training", 5),
    "plain_loops": ("training", 7),
    "strategies": ("training", 5),
    "overlap": ("training", 5),
}
QUICK_SECTIONS = [name for name, (module, _) in SECTIONS.items() if module == "library"]
QUICK_LAUNCHES = 2
SAVED = ROOT / "out" / "peers.csv"

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("sections", nargs="*", help=f"default: all of {', '.join(SECTIONS)}")
parser.add_argument("--launches", type=int, help="of each contestant, in place of a section's own")
kind = parser.add_mutually_exclusive_group()
kind.add_argument("--quick", action="store_true", help="the library, at fewer sizes and launches")
kind.add_argument("--publish", action="store_true", help="put the figures into the manual")
args = parser.parse_args()
if unknown := set(args.sections) - set(SECTIONS):
    parser.error(f"unknown sections {sorted(unknown)}; choose from {', '.join(SECTIONS)}")

figures = []
for name in args.sections or (QUICK_SECTIONS if args.quick else SECTIONS):
    module, launches = SECTIONS[name]
    if launches > 1:
        launches = args.launches or (QUICK_LAUNCHES if args.quick else launches)
    print(f"\n== {name}: {launches} launches each ==", flush=True)
    report = Report(name, processor_name(), launches, args.quick)
    getattr(import_module(f"benchmarks.{module}"), name)(report, launches)
    figures += report.figures
    save(SAVED, figures)
    if args.publish:
        publish(report.figures, [*SECTIONS])
missed = [f"{figure['section']}: {figure['row']}" for figure in figures if is_missed(figure)]
print(f"\nThe figures are in {SAVED}. {len(missed)} targets missed", *missed, sep="\n  ")
sys.exit(bool(missed))
