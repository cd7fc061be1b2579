"""Runs several benchmark command lines in one launch, with a pool of only 16 MiB for --rotate.

Saves how each ended as JSON, in the file that the first argument names.
"""

import json
import sys
from dataclasses import asdict
from pathlib import Path

from allreduce_bench.commands.benchmark import Measure
from allreduce_bench.measure import rotation
from tests.programs import joined
from tests.support.threads import run_in

rotation._MIN_POOL_BYTES, rotation.largest_cache = 16 << 20, lambda: 0
path, *command_lines = sys.argv[1:]
with joined() as world:
    ends = [asdict(run_in(world, Measure, flags)) for flags in command_lines]
    if world.rank == 0:
        Path(path).write_text(json.dumps(ends))
