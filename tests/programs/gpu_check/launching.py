"""Starts the ranks as child processes, and passes their small messages on."""

import multiprocessing
import os
import time
import traceback
from multiprocessing.connection import wait

from tests.programs.gpu_check.absent import tolerate_absent_packages

PART_SECONDS = 200


def run_parts(names, ranks, gpus, folder, deadline, report):
    """Report each part's outcome. After one that fails or hangs, the rest get new ranks."""
    spawn, left = multiprocessing.get_context("spawn"), list(names)
    while left and time.monotonic() < deadline:
        pipes = [spawn.Pipe() for _ in range(ranks)]
        processes = [
            spawn.Process(target=_be_a_rank, args=(rank, ranks, gpus, own, left, folder))
            for rank, (_, own) in enumerate(pipes)
        ]
        for process, (_, own) in zip(processes, pipes, strict=True):
            process.start()
            own.close()
        try:
            for status, lines in _outcomes([ours for ours, _ in pipes], deadline):
                report(left.pop(0), status, lines)
                if not left:
                    break
        finally:
            for process in processes:
                process.kill()
                process.join()
    for name in left:
        report(name, "NOT RUN", ["the time was up"])


def _outcomes(pipes, deadline):
    """Serve the ranks' allgathers, and yield each part's outcome, until the ranks are lost."""
    waiting, limit = {}, time.monotonic() + PART_SECONDS
    while ready := wait(pipes, max(0, min(limit, deadline) - time.monotonic())):
        for pipe in ready:
            try:
                kind, *content = pipe.recv()
            except EOFError:
                yield "FAIL", [f"rank {pipes.index(pipe)} ended. Its log may say why"]
                return
            if kind == "allgather":
                members, value = content
                values = waiting.setdefault(members, {})
                values[pipes.index(pipe)] = value
                if len(values) == len(members):
                    for member in waiting.pop(members):
                        pipes[member].send([values[other] for other in members])
                continue
            yield content
            limit = time.monotonic() + PART_SECONDS
            if kind == "error":
                return
    yield "FAIL", ["it did not end in time"]


def _be_a_rank(rank, ranks, gpus, pipe, names, folder):
    with (folder / f"rank-{rank}-of-{ranks}.log").open("a") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("NCCL_DEBUG", "INFO")
    if ranks > gpus:  # NCCL lets ranks share a GPU only if it takes them for different hosts.
        os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_NET="Socket")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    try:
        tolerate_absent_packages()
        from tests.programs.gpu_check.parts import run_part
        from tests.programs.gpu_check.world import PipeWorld

        world = PipeWorld(pipe, rank, tuple(range(ranks)))
        for name in names:
            outcome = run_part(name, world, folder)
            if rank == 0:
                pipe.send(("outcome", *outcome))
        time.sleep(PART_SECONDS)  # The launcher ends the ranks once it has every outcome.
    except Exception:
        traceback.print_exc()
        pipe.send(("error", "FAIL", traceback.format_exc().splitlines()[-6:]))
