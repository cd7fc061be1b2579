"""Runs several benchmark command lines in one launch, with a pool of only 16 MiB for --rotate.

A line may start with NAME=VALUE words, as in a shell. How each ended is saved as JSON, in the file
that the first argument names.
"""

import json
import os
import sys
from dataclasses import asdict
from itertools import takewhile
from pathlib import Path
from unittest.mock import patch

from allreduce_bench.commands.benchmark import Measure
from allreduce_bench.measure import rotation
from tests.programs import joined
from tests.support.threads import run_in


def end_of(words, world):
    assigned = dict(word.split("=") for word in takewhile(lambda word: word[0] != "-", words))
    with patch.dict(os.environ, assigned):
        return asdict(run_in(world, Measure, words[len(assigned) :]))


rotation._MIN_POOL_BYTES, rotation._MAX_GPU_CACHE_BYTES = 16 << 20, 0
rotation.largest_cache = lambda: 0
path, *command_lines = sys.argv[1:]
with joined() as world:
    ends = [end_of(line.split(), world) for line in command_lines]
    if world.rank == 0:
        Path(path).write_text(json.dumps(ends))
