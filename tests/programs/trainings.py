"""Runs several model_bench command lines in one launch, so that a framework loads once.

The first argument is JSON: by name, a command line and what to change meanwhile. The second is the
file for how each ended.

A line that starts with `-np N` runs on the first N ranks while the rest sleep. `-np 1` runs on the
last rank instead, because towers and multi-worker must each come first in their process. A line
that starts with `bench` is one of allreduce_bench's.
"""

import json
import re
import sys
from contextlib import nullcontext
from dataclasses import asdict
from functools import cache
from pathlib import Path
from pkgutil import resolve_name

from allreduce_bench.cli.main import BENCHMARK
from model_bench.command import Train
from tests.programs import joined
from tests.support import patches
from tests.support.threads import run_in


@cache
def group_of(size):
    if size == world.size:
        return world
    is_member = world.rank == world.size - 1 if size == 1 else world.rank < size
    return world.split(0 if is_member else None)


with joined() as world:
    ends = {}
    for name, (line, patch) in json.loads(sys.argv[1]).items():
        is_bench, size, arguments = re.fullmatch(r"(bench )?(?:-np (\d+) )?(.*)", line).groups()
        job_type = resolve_name(BENCHMARK.code) if is_bench else Train
        if group := group_of(int(size or world.size)):
            with getattr(patches, patch)() if patch else nullcontext():
                finished = run_in(group, job_type, arguments)
            if group.rank == 0:
                ends[name] = asdict(finished)
        world.sleeping_barrier()
    ends = {name: end for part in world.allgather(ends) for name, end in part.items()}
    if world.rank == 0:
        Path(sys.argv[2]).write_text(json.dumps(ends))
