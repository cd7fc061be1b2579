"""Checks that the order of a group's calls follows from the program, however late a rank is."""

import time
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook

from tests.programs.torch_checks import (
    LARGE,
    distance,
    own,
    raised_by,
    rank,
    ranks,
    recorded,
    total,
)


@contextmanager
def rank_0_first():
    """Rank 0 goes through the block before the others enter it, so its calls are still pending."""
    if rank:
        dist.recv(own(1), 0)
    yield
    for other in range(1, ranks) if rank == 0 else ():
        dist.send(own(1), other)


def start_sum(values):
    return dist.all_reduce(values, async_op=True)


@recorded
def barrier_waits_for_gloo():
    sizes, errors = [(other + 1) * LARGE for other in range(ranks)], []
    for is_async in (False, True):
        flags, uneven = own(8 * LARGE) > 1, torch.zeros(sum(sizes))
        parts = [torch.zeros(LARGE) for _ in range(ranks)] if rank == 0 else None
        works = [
            dist.all_reduce(flags, dist.ReduceOp.MAX, async_op=True),
            dist.gather(own(LARGE), parts, async_op=True),
            dist.all_to_all_single(
                uneven, own(ranks * sizes[rank]), sizes, [sizes[rank]] * ranks, async_op=True
            ),
        ]
        if barrier := dist.barrier(async_op=is_async):
            barrier.wait()
        errors += [
            sum(not work.is_completed() for work in works),
            distance(uneven, (torch.arange(ranks) + 1).repeat_interleave(torch.tensor(sizes))),
            distance(sum(parts), total) if parts else 0,
            distance(flags, 1),
        ]
    return max(errors)


@recorded
def callbacks_call_in_the_order_they_were_attached():
    """On rank 0 every callback runs late, and on the others at once."""

    def error_with(op):
        tensors = [torch.full((LARGE,), 1 << (rank + shift)) for shift in range(6)]

        def start(number):
            return dist.all_reduce(tensors[number], op, async_op=True).get_future()

        with rank_0_first():
            first = start(0)
            if rank:
                first.wait()
            second = first.then(lambda _: start(1).wait())
            start(2)
            second.then(lambda _: start(3).wait())
            first.add_done_callback(lambda _: start(4))
            last = start(5)
        last.wait()
        return max(distance(t, (2**ranks - 1) << shift) for shift, t in enumerate(tensors))

    return max(error_with(dist.ReduceOp.SUM), error_with(dist.ReduceOp.BOR))  # ours, and Gloo's


@recorded
def a_callback_with_no_known_place_raises():
    def sum_after(futures):
        return torch.futures.collect_all(futures).then(lambda _: dist.all_reduce(later))

    later = own(LARGE)
    with rank_0_first():
        alone = sum_after([start_sum(own(LARGE)).get_future()])
    alone.wait()
    with rank_0_first():
        first = start_sum(own(LARGE)).get_future()
        among_others = sum_after([first]) if rank == 0 else None
        last = start_sum(own(LARGE))
    last.wait()
    is_refused = rank or "different orders" in str(raised_by(among_others.wait))
    return max(distance(later, total), int(not is_refused))


@recorded
def a_wait_does_not_sit_out_later_calls():
    first, second = own(LARGE), own(LARGE)
    works = [start_sum(first)]
    with rank_0_first():
        works.append(start_sum(second))
        works[0].wait()
    works[1].wait()
    return max(distance(first, total), distance(second, total))


@recorded
def waiting_on_the_tensor():
    with functional.allow_inflight_collective_as_graph_input_ctx():
        time.sleep(0.05 * rank)
        work = start_sum(values := own(LARGE))
        error = distance(functional.wait_tensor(values), total)
    work.wait()
    return error


@recorded
def power_sgd():
    """Its callbacks reduce tensors of one size, while the main thread starts the next bucket."""

    def trained(pause, is_one_bucket_at_a_time):
        def hook(state, bucket):
            time.sleep(pause)
            future = powerSGD_hook(state, bucket)
            if is_one_bucket_at_a_time:
                future.wait()
            return future

        torch.manual_seed(0)
        layers = nn.Sequential(*(nn.Linear(32, 32) for _ in range(6)))
        model = nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=0.004)
        model.register_comm_hook(PowerSGDState(None, start_powerSGD_iter=2), hook)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        torch.manual_seed(rank)
        for _ in range(5):
            optimizer.zero_grad()
            model(torch.randn(8, 32)).square().mean().backward()
            optimizer.step()
        return nn.utils.parameters_to_vector(model.parameters()).detach()

    wanted = trained(0, True)
    dist.broadcast(wanted, 0)
    return distance(trained(0.005 * rank, False), wanted)
