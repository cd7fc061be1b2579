"""`python -m allreduce_bench` on a made-up GPU host, whose kernel files are in MADE_UP_KERNEL.

The stand-in's times mean nothing, so every row gets the bus bandwidth in MADE_UP_GB_S. And what
is a GiB to `accept` on a real host is 64 KiB here.
"""

import os
import sys
from pathlib import Path

from allreduce_bench.accept import checks, gpus, hosts, marks
from allreduce_bench.accept.command import Accept
from allreduce_bench.cli.main import main
from allreduce_bench.commands import workload
from allreduce_bench.job import Job
from allreduce_bench.measure import busy, runner
from tests.support.gpu_hosts import kernel_paths

SHRINK = 1 << 14


def fill_made_up_rates(row, fill_rates=runner.fill_rates):
    fill_rates(row)
    row.busbw_gb_s = float(os.environ["MADE_UP_GB_S"])


if __name__ == "__main__":
    for module, name, path in kernel_paths(Path(os.environ["MADE_UP_KERNEL"])):
        setattr(module, name, path)
    is_an_amd_rank = "MI300" in os.environ["STAND_IN_MODEL"] and "--supervised" in sys.argv
    if is_an_amd_rank and "torch" not in os.environ["HIDDEN_MODULES"]:
        import torch_on_a_gpu  # noqa: F401
    Job.command, Accept.command = (__spec__.name,), (__spec__.name, "accept")  # for the ranks too
    busy._MAX_SHARE_OF_CORES = 2  # Other tests share this machine.
    runner.fill_rates = fill_made_up_rates
    workload.DEFAULT_SIZES = "4:4"
    marks.MARKS = [mark._replace(size_bytes=mark.size_bytes // SHRINK) for mark in marks.MARKS]
    gpus._MIN_BYTES_TO_JUDGE //= SHRINK
    hosts.LARGEST_GPU_BYTES = checks.LARGEST_GPU_BYTES = hosts.LARGEST_GPU_BYTES // SHRINK
    hosts._MIN_ALLREDUCE_BYTES, hosts._copy_gb_s = {"cpu": 1024, "gpu": 1024}, lambda *_: 100.0
    checks._ONE_HOST_BYTES, checks._SWEEP_SIZES = 1024, [4, 1024, checks.LARGEST_GPU_BYTES]
    sys.exit(main(sys.argv[1:]))
