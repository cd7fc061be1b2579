"""Runs calls that are long enough to be cut into slices and segments, on hosts with two ports.

Writes what each rank saw as JSON to FOLDER/RANK.
"""

import json
import sys
from pathlib import Path

import numpy as np
import psutil

from allreduce_bench.comm import Communicator
from tests.support import library

COUNT = 5_000_011


def sent_bytes():
    counters = psutil.net_io_counters(pernic=True)
    return np.array([counters[port].bytes_sent for port in ("eth0", "eth1")])


def leave_on_an_error():
    with comm:
        if comm.rank == comm.size - 1:
            raise ValueError("the disk is full")
        comm.barrier()


comm = Communicator(timeout=60)
ramp, seen = np.arange(COUNT, dtype=np.int32), {"wrong": library.wrong_calls(comm, 12)}
for array in (np.empty_like(ramp), comm.empty(COUNT, np.int32)):
    array[:] = ramp + comm.rank
    before = sent_bytes()
    comm.barrier()
    comm.allreduce(array)
    comm.barrier()
    seen["shares"] = ((sent_bytes() - before) / array.nbytes).tolist()
    if (array != ramp * comm.size + sum(range(comm.size))).any():
        seen["wrong"].append("the long all-reduce")
comm.barrier()
seen["left"] = library.outcome(leave_on_an_error)
Path(sys.argv[1], str(comm.rank)).write_text(json.dumps(seen))
