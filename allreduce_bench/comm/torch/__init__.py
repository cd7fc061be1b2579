"""Importing this registers the torch.distributed backend "allreduce_bench"."""

import torch.distributed as dist

from allreduce_bench.comm.torch.process_group import NAME, ProcessGroup

dist.Backend.register_backend(NAME, ProcessGroup, devices=["cpu"])
