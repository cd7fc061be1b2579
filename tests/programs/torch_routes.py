"""Checks in which the ranks make one legal call in different ways, and must still meet."""

from unittest.mock import patch

import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.distributed import _functional_collectives as functional

from allreduce_bench import native
from tests.programs.torch_checks import LARGE, distance, own, rank, ranks, recorded, total

world, steps = dist.group.WORLD, torch.arange(ranks) + 1


class Tagged(torch.Tensor):
    pass


@recorded
def subclasses_on_one_rank():
    def error_with(wrap):
        def on(wrapping_rank, tensor):
            return wrap(tensor) if rank == wrapping_rank else tensor

        ones, hundreds = on(0, own(LARGE)), on(1, 100 * own(LARGE))
        for work in [dist.all_reduce(values, async_op=True) for values in (ones, hundreds)]:
            work.wait()
        dist.broadcast(sent := on(0, own(2)), 1)
        dist.all_gather(parts := [on(0, own(1)) for _ in range(ranks)], on(1, own(1)))
        dist.reduce_scatter_tensor(chunk := on(0, own(1)), on(1, own(ranks)))
        dist.all_to_all_single(swapped := on(0, own(ranks)), on(1, own(ranks)))
        return max(
            distance(ones, total),
            distance(hundreds, 100 * total),
            distance(sent, 2),
            distance(torch.cat(parts), steps),
            distance(chunk, total),
            distance(swapped, steps),
        )

    pending = functional.all_reduce(own(LARGE), "sum", world)
    dist.all_reduce(twice := pending if rank == 0 else pending.wait())
    errors = [distance(twice, total * ranks), error_with(lambda plain: plain.as_subclass(Tagged))]
    errors.append(error_with(functional.AsyncCollectiveTensor))
    with torch.inference_mode():
        errors.append(error_with(functional.AsyncCollectiveTensor))
    return max(errors)


@recorded
def short_forms_on_one_rank():
    largest, summed, sent, reduced = own(LARGE), own(LARGE), own(2), own(LARGE)
    parts = [own(1) for _ in range(ranks)]
    if rank == 0:
        world.allreduce(largest, dist.ReduceOp.MAX).wait()
        world.allreduce([summed], op=dist.ReduceOp.SUM).wait()
        world.broadcast(sent, root=1).wait()
        world.reduce(reduced, 1).wait()
        world.allgather(parts, own(1)).wait()
        world.barrier(timeout=None).wait()
    else:
        dist.all_reduce(largest, dist.ReduceOp.MAX)
        dist.all_reduce(summed)
        dist.broadcast(sent, 1)
        dist.reduce(reduced, 1)
        dist.all_gather(parts, own(1))
        dist.barrier()
    return max(
        distance(largest, ranks),
        distance(summed, total),
        distance(sent, 2),
        distance(reduced, total) if rank == 1 else 0,
        distance(torch.cat(parts), steps),
    )


@recorded
def split_sizes_on_some_ranks():
    """Rank 0 never gives sizes. The others give even ones, and then uneven ones."""
    errors = []
    for count in (1, 2):
        sizes = [count if rank and other else 1 for other in range(ranks)]
        given, swapped = sizes if rank else None, own(sum(sizes))
        work = dist.all_to_all_single(swapped, own(sum(sizes)), given, given, async_op=True)
        dist.all_reduce(bits := torch.tensor([1 << rank]), dist.ReduceOp.BOR, async_op=True).wait()
        work.wait()
        wanted = steps.repeat_interleave(torch.tensor(sizes))
        errors += [distance(swapped, wanted), distance(bits, 2**ranks - 1)]
    return max(errors)


@recorded
def fake_tensors_on_one_rank():
    if rank == 0:
        dist.all_reduce(torch.empty(LARGE, device="meta"))
        with FakeTensorMode():
            dist.all_reduce(own(LARGE))
            dist.barrier()
    dist.all_reduce(values := own(LARGE))
    return distance(values, total)


@recorded
def the_extension_on_some_ranks():
    with patch.object(native, "AVAILABLE", rank != ranks - 1):
        group = dist.new_group()
        dist.all_reduce(values := own(LARGE), group=group)
        dist.destroy_process_group(group)
    return distance(values, total)
