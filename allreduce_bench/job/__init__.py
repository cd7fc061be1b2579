"""Starting, watching and ending ranks."""

from allreduce_bench.job.base import Job
from allreduce_bench.job.dispatch import run_job
from allreduce_bench.job.launch import runs_under_torchrun
from allreduce_bench.job.run import Run

__all__ = ["Job", "Run", "run_job", "runs_under_torchrun"]
