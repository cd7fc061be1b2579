"""Runs a module as several ranks of a job that uses MASTER_ADDR, importing torch only once.

Takes the ranks to run, with commas between, then the module and its arguments.
"""

import gc
import os
import runpy
import sys

gc.disable()
import torch.distributed  # noqa: E402, F401

_, ranks, *sys.argv = sys.argv
for module in os.environ.get("PRELOADED", "").split():
    __import__(module)
gc.freeze()
gc.enable()
children = []
for rank in ranks.split(","):
    if not (child := os.fork()):
        os.environ["RANK"] = rank
        runpy.run_module(sys.argv[0], run_name="__main__")
        sys.exit()
    children.append(child)
sys.exit(any([os.waitpid(child, 0)[1] for child in children]))
