"""The Slurm allocation that this process runs in: its nodes, and the slots on each."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from allreduce_bench.job.hostfile import Host, parse_host_list
from allreduce_bench.results.console import fold_hosts
from allreduce_bench.units import counted


@dataclass(frozen=True)
class Allocation:
    job_id: str
    hosts: Sequence[Host]

    @property
    def is_only_this_host(self) -> bool:
        return [host.name for host in self.hosts] == [os.environ.get("SLURMD_NODENAME")]

    def has_all(self, hosts: Sequence[Host]) -> bool:
        return {host.name for host in hosts} <= {host.name for host in self.hosts}

    def select(self, asked: Sequence[Host]) -> list[Host]:
        """Return some of its nodes, with Slurm's slots for any that the user gave none.

        They come in Slurm's order. It starts them so, and MPICH would mix up their slots.
        """
        by_name = {host.name: host for host in asked}
        pairs = ((by_name[own.name], own) for own in self.hosts if own.name in by_name)
        return [given if given.has_slots else own for given, own in pairs]


def describe_nodes(job_id: str, hosts: Sequence[Host]) -> str:
    slots = counted(sum(host.slots for host in hosts), "slot")
    return f"Slurm job {job_id} gives {slots} on {fold_hosts(host.name for host in hosts)}"


def slurm_job_id() -> str | None:
    return os.environ.get("SLURM_JOB_ID") or os.environ.get("SLURM_JOBID")


def read_allocation(has_gpu_count: bool = False) -> Allocation | None:
    """Return the allocation of `salloc` or `sbatch`, or the nodes of the `srun` that started us.

    A prolog has a job's id and nodes too, but no tasks, and must stay on its own node.
    `has_gpu_count` says that the user has given -g, which will multiply the slots.
    """
    tasks, job_id = _expand_counts(os.environ.get("SLURM_TASKS_PER_NODE", "")), slurm_job_id()
    if not (job_id and tasks) or "SLURM_SCRIPT_CONTEXT" in os.environ:
        return None
    if not {"SLURM_NTASKS", "SLURM_NTASKS_PER_NODE"} & os.environ.keys():
        # Slurm then counts one task for each CPU that it gave, which says nothing of the GPUs.
        per_node = 1 if has_gpu_count else _gpus_per_node()
        tasks = [per_node or count for count in tasks]
    if tasks == [1] and not os.environ.get("SLURMD_NODENAME"):
        tasks = [2]  # One rank would communicate nothing, and `salloc` alone gives one task.
    for variable in ("SLURM_JOB_NODELIST", "SLURM_STEP_NODELIST"):
        nodes = (
            parse_host_list(listed, lambda _: None) if (listed := os.environ.get(variable)) else []
        )
        if len(nodes) == len(tasks):
            return Allocation(
                job_id, [replace(h, slots=n) for h, n in zip(nodes, tasks, strict=True)]
            )
    return None


def _expand_counts(text: str) -> list[int]:
    """Return Slurm's `4,2(x3)` as [4, 2, 2, 2]."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    return [int(count) for count, repeats in runs for _ in range(int(repeats or 1))]


def _gpus_per_node() -> int:
    """Return the count in --gpus-per-node, such as `h100:8`, or else that of this node, or 0."""
    text = os.environ.get("SLURM_GPUS_PER_NODE") or os.environ.get("SLURM_GPUS_ON_NODE", "")
    return sum(map(int, re.findall(r"(?:^|[:,])(\d+)(?=,|$)", text)))
