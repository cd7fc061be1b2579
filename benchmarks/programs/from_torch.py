"""torch.distributed on Gloo and on our backend. Prints "name size microseconds" for an all-reduce
of each size, or with no sizes, for a DDP step."""

import sys
import time
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook

import allreduce_bench.comm.torch  # noqa: F401
from benchmarks.programs.timing import median_us

dist.init_process_group("allreduce_bench")
groups = {"ours": dist.group.WORLD, "Gloo": dist.new_group(backend="gloo")}


def slowest(seconds):
    dist.all_reduce(torch.from_numpy(seconds), dist.ReduceOp.MAX)
    return seconds


def all_reduces(sizes):
    for size in sizes:
        for name, group in groups.items():
            values = torch.full((size // 4,), dist.get_rank() + 1.0)
            dist.all_reduce(values, group=group)
            assert (values == 3).all()
            # The sums soon overflow, which no processor here is slower for.
            yield (
                name,
                size,
                median_us(partial(dist.all_reduce, values, group=group), dist.barrier, slowest),
            )


def stepper(group, communicates=True, hook=None):
    layer = torch.nn.TransformerEncoderLayer(512, 8, batch_first=True)
    model = torch.nn.parallel.DistributedDataParallel(
        torch.nn.TransformerEncoder(layer, 4), process_group=group, gradient_as_bucket_view=True
    )
    if hook:
        model.register_comm_hook(None, hook)
    optimizer, batch = torch.optim.SGD(model.parameters(), 0.01), torch.randn(2, 32, 512)

    def step():
        with nullcontext() if communicates else model.no_sync():
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()

    return step


def ddp_steps(warm_up=4, steps=20):
    steppers = {name: stepper(group) for name, group in groups.items()}
    steppers["alone"] = stepper(groups["Gloo"], communicates=False)
    steppers["buckets"] = stepper(groups["Gloo"], hook=noop_hook)
    seconds = {name: np.empty(warm_up + steps) for name in steppers}
    for number in range(warm_up + steps):
        for name, step in steppers.items():
            dist.barrier()
            start = time.perf_counter()
            step()
            seconds[name][number] = time.perf_counter() - start
    return [(name, 0, np.median(slowest(found)[warm_up:]) * 1e6) for name, found in seconds.items()]


for line in all_reduces(map(int, sys.argv[1:])) if sys.argv[1:] else ddp_steps():
    if dist.get_rank() == 0:
        print(*line)
groups.clear()  # If a Gloo group outlives the program, its threads may abort the exit.
dist.destroy_process_group()
