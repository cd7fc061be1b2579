"""This machine's memory, shared memory and cores, within the limits of our cgroup."""

import math
import os
import platform
from collections.abc import Iterator
from pathlib import Path

import psutil

from allreduce_bench.text import read_kernel_file

_CGROUPS = Path("/sys/fs/cgroup")
_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")
_MEMORY_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def available_memory() -> int:
    """Return the bytes that can be allocated without swapping or reaching a cgroup's limit."""
    room = [psutil.virtual_memory().available]
    for folder in _cgroup_folders("memory"):
        for limit_file, usage_file, reclaimable in _MEMORY_FILES:
            limit, usage = map(read_kernel_file, (folder / limit_file, folder / usage_file))
            if limit.isdecimal() and usage.isdecimal():
                statistics = read_kernel_file(folder / "memory.stat").split()
                cache = dict(zip(statistics[::2], statistics[1::2], strict=False))
                room.append(int(limit) - int(usage) + int(cache.get(reclaimable, 0)))
    return max(0, min(room))


def free_shared_memory() -> int:
    try:
        status = os.statvfs("/dev/shm")
    except OSError:
        return 0
    return status.f_bavail * status.f_frsize


def cpu_quota() -> float:
    """Return the cgroup's limit on processor time, in cores, or infinity if there is none."""
    quotas = [math.inf]
    for folder in _cgroup_folders("cpu"):
        quota, *period = read_kernel_file(folder / "cpu.max").split() or [
            read_kernel_file(folder / "cpu.cfs_quota_us"),
            read_kernel_file(folder / "cpu.cfs_period_us"),
        ]
        if quota.isdecimal() and period and period[0].isdecimal():
            quotas.append(int(quota) / int(period[0]))
    return min(quotas)


def launcher_cores() -> set[int]:
    """Return the cores that the launcher could use here, before it bound this rank to some."""
    own = os.sched_getaffinity(0)
    try:
        return own | os.sched_getaffinity(os.getppid())
    except OSError:
        return own


def machine_id() -> str:
    """Return an id that is the same for all containers on one machine."""
    return read_kernel_file(Path("/proc/sys/kernel/random/boot_id")) or platform.node()


def processor_name() -> str:
    for line in read_kernel_file(Path("/proc/cpuinfo")).splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()


def largest_cache() -> int:
    """Return the bytes in the processor's largest cache, or 0 if the kernel does not say."""
    sizes = (read_kernel_file(path).removesuffix("K") for path in _CACHES.glob("index*/size"))
    return max((int(size) << 10 for size in sizes if size.isdecimal()), default=0)


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's cgroup and its ancestors, for cgroup v1 or v2."""
    for line in read_kernel_file(Path("/proc/self/cgroup")).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                yield _CGROUPS / controllers / folder
