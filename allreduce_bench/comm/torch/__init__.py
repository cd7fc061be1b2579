"""Importing this registers the torch.distributed backend "allreduce_bench"."""

from allreduce_bench.comm.torch.process_group import NAME, ProcessGroup, dist

dist.Backend.register_backend(NAME, ProcessGroup, devices=["cpu"])

__all__: list[str] = []
