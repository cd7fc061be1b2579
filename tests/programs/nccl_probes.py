"""Watches the nccl backend at work on two ranks of the stand-in, and prints what it saw as JSON."""

import ctypes
import json
import os
import signal
import sys
import threading
import time
from unittest.mock import patch

import cupy

from allreduce_bench import native
from allreduce_bench.backends.nccl.communicator import NcclCommunicator
from allreduce_bench.backends.registry import require_backend
from allreduce_bench.cases.case import Case
from allreduce_bench.devices.driver import GpuError
from allreduce_bench.measure.runner import Runner, prepare_checked, started_backend
from tests.programs import joined

copied = ctypes.c_size_t.in_dll(ctypes.CDLL("libcuda.so.1"), "stand_in_bytes_copied")


def python_calls_inside_steps(backend, world):
    """Count the calls of Python during each run of the extension, one of which waits 0.6 s."""
    operation, counts = backend.prepare(Case((1 << 10,), timing="pipelined"), world), []
    is_inside = False

    def watch(frame, event, function):
        nonlocal is_inside
        if function is native.extension.run:
            is_inside = event == "c_call"
            counts.extend([0] * is_inside)
        elif is_inside:
            counts[-1] += 1

    sys.setprofile(watch)
    operation.time(3)
    time.sleep(0.6 * world.rank)
    operation.run()
    sys.setprofile(None)
    operation.close()
    return counts


def bytes_for_a_checked_step(backend, case, world):
    operation, checked = prepare_checked(backend, case, world)
    before = cupy.traffic.bytes + copied.value
    checked.time(1)
    operation.close()
    return checked.error or cupy.traffic.bytes + copied.value - before


def status_without_the_wait(backend, world):
    real_time = NcclCommunicator.time

    def time_then_lose_the_race(communicator, plan):
        communicator.wait()
        return real_time(communicator, plan)

    with (
        patch.object(NcclCommunicator, "add_wait", lambda communicator, plan: None),
        patch.object(NcclCommunicator, "time", time_then_lose_the_race),
        patch("allreduce_bench.backends.nccl.backend.NcclOperation.close", lambda operation: None),
    ):
        status = Runner("nccl", backend, world, "", 3, 0).measure(Case((1 << 10,))).row.status
    backend.communicator.wait()
    return status


def how_a_hang_ends(backend, world):
    """Rank 0 waits for a call that rank 1 has not made, until Ctrl-C. Then rank 1 makes it."""
    operation = backend.prepare(Case((1 << 10,)), world)
    try:
        if world.rank:
            world.barrier()
        else:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        operation.run()
        operation.run()
    except KeyboardInterrupt:
        world.barrier()
        return "interrupted"
    except GpuError as error:
        return str(error)


with joined() as world:
    require_backend("nccl", world)
    with started_backend("nccl", world) as backend:
        cases = [
            Case((2,)),
            Case((1 << 22,)),
            Case((1 << 18,) * 5, in_place=True),
            Case((1 << 16,), timing="pipelined", rotation_bytes=1 << 30),
        ]
        seen = {
            "python calls": python_calls_inside_steps(backend, world),
            "bytes": [bytes_for_a_checked_step(backend, case, world) for case in cases],
            "without the wait": status_without_the_wait(backend, world),
        }
        seen["hang"] = world.allgather(how_a_hang_ends(backend, world))
        if world.rank == 0:
            print(json.dumps(seen), flush=True)
        world.barrier()
        world.leave()
        os._exit(0)  # An aborted communicator cannot be destroyed.
