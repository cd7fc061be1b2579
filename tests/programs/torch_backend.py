"""Uses torch.distributed on our backend, and writes to FOLDER/RANK, as JSON, how far each result is
from the right one and which of our collectives it took."""

import json
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.fx.experimental.proxy_tensor import make_fx

from tests.programs import torch_ordering, torch_routes  # noqa: F401
from tests.programs.torch_checks import distance, own, raised_by, rank, ranks, recorded, seen, total


@recorded
def reductions():
    ops = {"SUM": total, "AVG": total / ranks, "MIN": 1, "MAX": ranks}
    errors = []
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        for op, wanted in ops.items():
            dist.all_reduce(values := own(300, dtype=dtype), getattr(dist.ReduceOp, op))
            errors.append(
                distance(values, wanted) if op != "AVG" else round(distance(values, wanted), 2)
            )
    dist.all_reduce(large := own(1 << 19))
    return max(*errors, distance(large, total))


@recorded
def the_other_collectives():
    steps = torch.arange(ranks) + 1
    dist.broadcast(flags := own(5) > 1, ranks - 1)
    dist.reduce(summed := own(5), 1)
    dist.all_gather(parts := [own(2) for _ in range(ranks)], torch._neg_view(-own(2)))
    dist.all_gather_into_tensor(whole := own(ranks), own(1))
    dist.reduce_scatter_tensor(chunk := own(1), own(ranks) * steps)
    dist.all_to_all_single(swapped := own(ranks), own(ranks) + 10 * steps)
    dist.barrier()
    return max(
        distance(flags, 1),
        distance(summed, total) if rank == 1 else 0,
        distance(torch.stack(parts), steps[:, None]),
        distance(whole, steps),
        distance(chunk, total * (rank + 1)),
        distance(swapped, steps + 10 * (rank + 1)),
    )


@recorded
def strided_on_one_rank_and_empty():
    grid = own(4, 2)
    dist.all_reduce(grid[:, 0] if rank else grid.view(-1)[:4])
    dist.all_reduce(own(0), dist.ReduceOp.AVG)
    return distance(grid.sum(), 4 * total + 4 * (rank + 1))


@recorded
def mean_of_a_list_of_uneven_chunks():
    errors = []
    for dtype, value in ((torch.float16, 60000), (torch.int8, 100)):
        chunks = [torch.full((1 + other,), value, dtype=dtype) for other in range(ranks)]
        dist.reduce_scatter(mean := torch.zeros_like(chunks[rank]), chunks, dist.ReduceOp.AVG)
        errors.append(distance(torch.cat([mean, *chunks]).double(), value))
    return max(errors)


@recorded
def left_to_gloo():
    dist.all_reduce(bits := torch.tensor([1 << rank]), dist.ReduceOp.BOR)
    dist.gather(own(1), parts := [own(1) for _ in range(ranks)] if rank == 0 else None)
    dist.reduce_scatter(chunk := own(1), [own(1) for _ in range(ranks)])
    sending = dist.isend(own(1), (rank + 1) % ranks)
    dist.recv(passed := own(1), (rank - 1) % ranks)
    sending.wait()
    return max(
        distance(bits, 2**ranks - 1),
        distance(chunk, total),
        distance(sum(parts), total) if parts else 0,
        distance(passed, (rank - 1) % ranks + 1),
    )


@recorded
def objects():
    dist.all_gather_object(names := [None] * ranks, "x" * rank)
    return int(names != ["x" * other for other in range(ranks)])


def gloo_threads():
    return sum("gloo" in name.read_text() for name in Path("/proc/self/task").glob("*/comm"))


@recorded
def subgroups():
    threads = gloo_threads()
    for _ in range(3):  # each gets the same name
        dist.destroy_process_group(dist.new_group([*range(ranks)], use_local_synchronization=True))
    assert gloo_threads() <= threads, "a destroyed group kept its threads"
    group = dist.new_group([1, ranks - 1] if ranks > 2 else [0, 1])
    if group is dist.GroupMember.NON_GROUP_MEMBER:
        return 0
    dist.broadcast(values := own(3), ranks - 1, group)
    dist.all_reduce(values, group=group)
    dist.destroy_process_group(group)
    return distance(values, 2 * ranks)


@recorded
def split_groups():
    ends = dist.group.WORLD.split_group([ranks - 1, 0], group_name="ends")
    if rank not in (0, ranks - 1):
        return int(ends is not None)
    ends.allreduce(values := own(3), dist.ReduceOp.AVG).wait()
    is_as_asked = (ends.rank(), ends.size(), ends.group_name) == (int(rank > 0), 2, "ends")
    return max(distance(values, (1 + ranks) / 2), int(not is_as_asked))


@recorded
def async_calls_return_before_the_others_come():
    tensors = [own(1 << 18) * scale for scale in range(4)]
    if rank == 1:
        dist.recv(own(1), 0)
    works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
    was_early = rank != 0 or not works[0].is_completed()
    if rank == 0:
        dist.send(own(1), 1)
    doubled = works[3].get_future().then(lambda done: 2 * done.value()[0])
    for work in works:
        work.wait()
    errors = [distance(tensor, total * scale) for scale, tensor in enumerate(tensors)]
    return max(*errors, distance(doubled.wait(), 6 * total), int(not was_early))


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 3))


def trained(model, part):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for step in range(5):
        batch = torch.randn(4 * ranks, 9, generator=torch.Generator().manual_seed(step))[part]
        optimizer.zero_grad()
        nn.functional.mse_loss(model(batch[:, :6]), batch[:, 6:]).backward()
        optimizer.step()
    whole = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]
    return torch.cat([p.detach().reshape(-1) for p in whole])


one_process, own_part = trained(network(0), slice(None)), slice(4 * rank, 4 * rank + 4)


@recorded
def ddp():
    model = nn.parallel.DistributedDataParallel(network(rank), bucket_cap_mb=1e-4)
    return distance(trained(model, own_part), one_process)


@recorded
def callbacks_that_wait():
    def again(done):
        return dist.all_reduce(done.value()[0], async_op=True).get_future().wait()[0]

    twice = dist.all_reduce(own(1 << 18), async_op=True).get_future().then(again)
    return distance(twice.wait(), total * ranks)


@recorded
def compiled():
    model = torch.compile(nn.parallel.DistributedDataParallel(network(rank)), backend="eager")
    return distance(trained(model, own_part), one_process)


@recorded
def fsdp():
    model, mesh = network(0), init_device_mesh("cpu", (ranks,))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    return distance(trained(model, own_part), one_process)


@recorded
def tensor_parallel():
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    model = parallelize_module(network(0), init_device_mesh("cpu", (ranks,)), plan)
    return distance(trained(model, slice(None)), one_process)


seen["independent"] = distance(trained(network(0), own_part), one_process)
mean = dist.ReduceOp.AVG
seen["errors"] = [
    raised_by(lambda: dist.all_reduce(own(1 + rank), mean)),
    raised_by(lambda: dist.all_reduce(own(1 + rank), mean, async_op=True).wait()),
    raised_by(lambda: dist.all_reduce(own(1 + rank), mean, async_op=True).get_future().wait()),
]


def error_in_backward(hook):
    wide = nn.parallel.DistributedDataParallel(nn.Linear(600, 600))
    if hook:
        wide.register_comm_hook(None, hook)
    if rank:
        return raised_by(lambda: wide(own(600)).sum().backward())
    return raised_by(lambda: dist.all_reduce(own(1), mean))


def summed(values):
    dist.all_reduce(values := values * 2)
    return values


def time_out(set_timeout, call):
    """Rank 0 waits for ranks that never call, in a group whose first timeout is 20 s."""
    group = dist.new_group(timeout=timedelta(seconds=20))
    set_timeout(group)
    group.allreduce(own(1), mean, timedelta(seconds=30)).wait()  # this must not outlast its call
    error = raised_by(lambda: call(group)) if rank == 0 else None
    dist.barrier()
    return error


def average(group):
    dist.all_reduce(own(1), mean, group)


seen["errors"] += [error_in_backward(None), error_in_backward(allreduce_hook)]
seen["traces"] = [
    raised_by(lambda: torch.jit.trace(summed, own(1 << 18))),
    raised_by(lambda: make_fx(summed)(own(1 << 18))),
]
short = timedelta(seconds=0.25)
seen["timeouts"] = [
    time_out(lambda group: group.set_timeout(short), average),
    time_out(lambda group: dist.distributed_c10d._set_pg_timeout(short, group), average),
    time_out(lambda _: None, lambda group: group.allreduce(own(1), mean, short).wait()),
    time_out(lambda _: None, lambda group: dist.barrier(group, timeout=short)),
]
if rank == 0:
    dist.broadcast(own(1 << 20), 0, async_op=True)
else:
    dist.broadcast(last := own(1 << 20), 0)
    seen["never waited for"] = last.max().item()
    dist.destroy_process_group()
Path(sys.argv[1], str(rank)).write_text(json.dumps(seen))
