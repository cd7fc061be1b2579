"""Run the comparisons. Exits 1 if a target is missed. Keep the machine otherwise idle."""

import argparse
import sys
from importlib import import_module

from benchmarks.harness import Targets

# Name: module, and the launches that its medians are taken over.
SECTIONS = {
    "plain_c": ("collectives", 21),
    "sweep": ("collectives", 21),
    "gradients": ("collectives", 21),
    "halves": ("collectives", 21),
    "growth": ("collectives", 21),
    "link": ("network", 21),
    "accept": ("network", 10),
    "prediction": ("cost_model", 7),
    "training": ("training", 5),
    "strategies": ("training", 5),
    "overlap": ("training", 5),
    "soak": ("soak", 1),
}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("sections", nargs="*", help=f"default: all of {', '.join(SECTIONS)}")
parser.add_argument("--launches", type=int, help="fewer give a quick look, not a result")
args = parser.parse_args()
if unknown := set(args.sections) - set(SECTIONS):
    parser.error(f"unknown sections {sorted(unknown)}; choose from {', '.join(SECTIONS)}")

targets = Targets()
for name in args.sections or SECTIONS:
    module, launches = SECTIONS[name]
    launches = args.launches or launches
    print(f"\n== {name}: {launches} launches each ==", flush=True)
    getattr(import_module(f"benchmarks.{module}"), name)(targets, launches)
print(f"\n{len(targets.missed)} targets missed", *targets.missed, sep="\n  ")
sys.exit(bool(targets.missed))
