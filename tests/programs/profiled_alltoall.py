"""Saves rank 0's profile of an uneven and an even all-to-all, on Gloo and on our backend."""

import sys

import torch
import torch.distributed as dist

from allreduce_bench.comm.torch import NAME

dist.init_process_group("gloo")
rank, rows = dist.get_rank(), torch.tensor([[1, 3], [5, 0]])
sent, received = rows[rank].tolist(), rows[:, rank].tolist()
for backend in ("gloo", NAME):
    group = dist.new_group(backend=backend)
    with torch.profiler.profile(record_shapes=True) as profile:
        result, source = torch.empty(sum(received), 4), torch.ones(sum(sent), 4)
        dist.all_to_all_single(result, source, received, sent, group)
        dist.all_to_all_single(torch.empty(8), torch.ones(8), group=group)
    if rank == 0:
        profile.export_chrome_trace(f"{sys.argv[1]}/{backend}.json")
dist.destroy_process_group()
