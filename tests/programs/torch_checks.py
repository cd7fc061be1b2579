"""Importing this makes the default group on our backend. It has what the checks of it share."""

from datetime import timedelta

import torch
import torch.distributed as dist

import allreduce_bench.comm.torch  # noqa: F401
from allreduce_bench.comm import Communicator
from allreduce_bench.comm.calls import COLLECTIVES

dist.init_process_group("allreduce_bench", timeout=timedelta(seconds=120))
rank, ranks = dist.get_rank(), dist.get_world_size()
total = ranks * (ranks + 1) // 2
LARGE = 1 << 18  # we reduce this many elements ourselves between hosts too
seen, taken, call = {}, set(), Communicator._call
Communicator._call = lambda comm, code, *rest: (
    taken.add(COLLECTIVES[code]),
    call(comm, code, *rest),
)


def recorded(check):
    taken.clear()
    seen[check.__name__] = [check(), sorted(taken)]


def own(*shape, dtype=torch.float32):
    return torch.full(shape, rank + 1).to(dtype)


def distance(found, wanted):
    return (found.double() - wanted).abs().max().item()


def raised_by(action):
    try:
        action()
    except RuntimeError as error:
        return str(error)
