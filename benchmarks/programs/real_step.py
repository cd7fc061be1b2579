"""Trains a few real steps of each layout, and prints `NAME 0 FIGURE` for each.

Takes `time` or `memory`, and the cases by name as JSON. The figure is the microseconds of a step in
which a collective is under way, or the most bytes that any rank's tensors take.
"""

import ctypes
import gc
import json
import statistics
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.layout_cases import LayoutCase
from tests.support.real_layouts import RealStep

mallinfo = ctypes.CDLL(None).mallinfo2
mallinfo.restype = type("Info", (ctypes.Structure,), {"_fields_": [("n", ctypes.c_size_t * 10)]})


def allocated_bytes() -> int:
    counts = mallinfo().n
    return counts[4] + counts[7]  # in mappings of their own, and in the heaps


class PeakMemory(TorchDispatchMode):
    most = 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **options or {})
        self.most = max(self.most, allocated_bytes())
        return result


def memory(case: LayoutCase) -> float:
    RealStep(case.config | {"hidden_size": 64, "intermediate_size": 64}, *case.parsed()).run()
    gc.collect()  # That step has loaded all the code that the real one needs.
    before, step = allocated_bytes(), RealStep(case.config, *case.parsed())
    step.run()
    gc.collect()
    with PeakMemory() as peak:
        step.run()
    dist.all_reduce(most := torch.tensor(peak.most - before), dist.ReduceOp.MAX)
    return most.item()


def busy_microseconds(step: RealStep) -> float:
    dist.barrier()
    with torch.profiler.profile() as profile:
        step.run()
    with tempfile.TemporaryDirectory() as folder:
        profile.export_chrome_trace(f"{folder}/trace.json")
        events = json.loads(Path(folder, "trace.json").read_text())["traceEvents"]
    busy = end = 0.0
    for start, length in sorted((e["ts"], e["dur"]) for e in events if "gloo:" in e["name"]):
        busy, end = busy + max(0, start + length - max(start, end)), max(end, start + length)
    return busy


def time(case: LayoutCase) -> float:
    step = RealStep(case.config, *case.parsed())
    step.run()
    return statistics.median(busy_microseconds(step) for _ in range(3))


torch.set_num_threads(1)
dist.init_process_group("gloo")
for name, case in json.loads(sys.argv[2]).items():
    figure = {"time": time, "memory": memory}[sys.argv[1]](LayoutCase(*case))
    if dist.get_rank() == 0:
        print(name, 0, figure, flush=True)
dist.destroy_process_group()
