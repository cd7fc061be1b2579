"""Puts Communicators through right calls, wrong calls and lost ranks, and writes what each rank saw
as JSON to FOLDER/RANK. Takes FOLDER and how many random calls to make."""

import json
import os
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import psutil

from allreduce_bench.comm import Communicator
from tests.support import library
from tests.support.library import outcome

folder, calls = Path(sys.argv[1]), int(sys.argv[2])
ones = np.ones(1000, np.float32)


def timing_out():
    """The last rank comes when all the others have given up."""
    with Communicator(timeout=60) as comm:
        comm._router.monitor._timeout = 0.5  # making it may take longer
        if not is_last:
            found = outcome(lambda: comm.allreduce(ones))
        main.barrier()
        return outcome(lambda: comm.allreduce(ones)) if is_last else found


def interrupted():
    """The first rank gets Ctrl-C while all wait for the last."""
    with Communicator() as comm:
        if comm.rank == 0:
            threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
        if not is_last:
            found = outcome(lambda: comm.allreduce(ones))
        main.barrier()
        return outcome(lambda: comm.allreduce(ones)) if is_last else found


def leaving_on_an_error():
    def work():
        with Communicator() as comm:
            main.barrier()
            if is_last:
                raise ValueError("the disk is full")
            comm.allreduce(ones)

    return outcome(work)


def last_call_before_closing():
    """The root is done while its data is still on the way."""
    with Communicator() as comm:
        return float(comm.broadcast(np.full(1 << 20, comm.rank + 1.0)).max())


def exit_code_of_a_child():
    """Returns None if the child, which ends as a script does, has not ended within 20 seconds."""
    if not (child := os.fork()):
        sys.exit(7)
    try:
        return psutil.Process(child).wait(20)
    except psutil.TimeoutExpired:
        os.kill(child, signal.SIGKILL)


def windows_left_by_unclosed():
    before = len(library.windows())
    for _ in range(2):
        Communicator().allreduce(np.ones(1))
    return len(library.windows()) - before


with Communicator() as main:
    is_last = main.rank == main.size - 1
    seen = {
        "place": [main.rank, main.size, main.local_rank, main.local_size],
        "child": exit_code_of_a_child(),
        "unclosed": windows_left_by_unclosed(),
        "wrong": library.wrong_calls(main, calls, 5 << 20 if main.size == 3 else 1 << 19),
        "wrong means": library.wrong_means(main),
        "long means": library.wrong_means(main, [600_000 // main.size], [np.dtype("int64")]),
        "half errors": library.half_errors(main),
        "unnoticed": library.unnoticed_mistakes(main),
        "two threads": library.sums_from_two_threads(main, 10),
        "busy": library.share_of_a_core_while_waiting(main),
        "timeout": timing_out(),
        "interrupted": interrupted(),
        "left": leaving_on_an_error(),
        "last call": last_call_before_closing(),
        "modules": [name for name in ("mpi4py.MPI", "torch", "tensorflow") if name in sys.modules],
    }
    main.barrier()
seen["closed"] = outcome(main.barrier)
(folder / str(main.rank)).write_text(json.dumps(seen))
