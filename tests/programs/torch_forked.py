"""Runs a module as one host's ranks of a job that meets at MASTER_ADDR, importing torch only once.

Takes the first rank, the number of ranks, and then the module and its arguments.
"""

import gc
import os
import runpy
import sys
from importlib import import_module
from itertools import count

_ports = count(29600)


def forked_ranks(cluster, slots, program):
    """A command for each host."""
    job = f"WORLD_SIZE={sum(slots)} MASTER_ADDR=node1 MASTER_PORT={next(_ports)} OMP_NUM_THREADS=1"
    return [
        f"{cluster.on(host)} env {job} python -m {__name__} {sum(slots[:index])} {ranks} {program}"
        for index, (host, ranks) in enumerate(zip(cluster.hosts, slots, strict=False))
    ]


def main():
    _, first, ranks, *sys.argv = sys.argv
    gc.disable()
    import_module("torch.distributed")
    if "torch_backend" in sys.argv[0]:
        import_module("torch.distributed.fsdp")
        import_module("torch._dynamo")
    gc.freeze()
    gc.enable()
    children = []
    for rank in range(int(first), int(first) + int(ranks)):
        if not (child := os.fork()):
            os.environ["RANK"] = str(rank)
            runpy.run_module(sys.argv[0], run_name="__main__")
            sys.exit()
        children.append(child)
    statuses = [os.waitpid(child, 0)[1] for child in children]
    sys.exit(any(statuses))


if __name__ == "__main__":
    main()
