"""Runs several model_bench command lines in one launch, so that TensorFlow loads once.

The first argument is JSON: by name, a command line and what to change meanwhile. The second is the
file for how each ended.
"""

import json
import sys
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path

from model_bench.command import Train
from tests.programs import joined
from tests.support import patches
from tests.support.threads import run_in

with joined() as world:
    ends = {}
    for name, (arguments, patch) in json.loads(sys.argv[1]).items():
        with getattr(patches, patch)() if patch else nullcontext():
            ends[name] = asdict(run_in(world, Train, arguments))
    if world.rank == 0:
        Path(sys.argv[2]).write_text(json.dumps(ends))
