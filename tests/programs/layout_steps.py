"""Runs a real step of each case in FOLDER/cases.json, and saves each rank's calls in FOLDER.

The ranks are forked from this process, so that PyTorch and transformers are imported only once.
"""

import json
import multiprocessing
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.layout_cases import LayoutCase
from tests.support.real_layouts import CallRecorder, RealStep

folder = Path(sys.argv[1])
cases = {
    name: LayoutCase(*case)
    for name, case in json.loads((folder / "cases.json").read_text()).items()
}


def record(rank, ranks):
    torch.set_num_threads(1)
    store, timeout = f"file://{folder}/store-{ranks}", timedelta(seconds=120)
    dist.init_process_group("gloo", store, timeout, ranks, rank)
    seen = {}
    for name, case in cases.items():
        if case.parsed()[0].ranks == ranks:
            print(f"{name}\n" * (rank == 0), end="", flush=True)
            step = RealStep(case.config, *case.parsed())
            if case.parsed()[0].pp > 1:
                step.run()  # In their first step, the stages tell each other their shapes.
            with CallRecorder() as recorder:
                step.run()
            seen[name] = [*recorder.calls.items()]
    (folder / f"{rank}-of-{ranks}.json").write_text(json.dumps(seen))
    dist.barrier()


for case in cases.values():
    AutoModelForCausalLM._model_mapping[type(AutoConfig.for_model(**case.config))]
for ranks in {case.parsed()[0].ranks for case in cases.values()}:
    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=record, args=(rank, ranks)) for rank in range(ranks)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    if any(process.exitcode for process in processes):
        sys.exit(1)
