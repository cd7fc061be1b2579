"""What DDP and FSDP share: a process group, and a known sum sent along their own path."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from allreduce_bench.cases.dtypes import Array
from model_bench.settings import Settings
from model_bench.torch.state import as_array
from model_bench.torch.tasks import Tensor
from model_bench.torch.trainer import Context, TorchTrainer
from model_bench.trainer import Received, Transfer

_DIGITS = 3  # DDP averages by multiplying with 1/ranks, which is not exact


class Synchronous(TorchTrainer):
    sums_gradients = True
    blocks: Sequence[str] = ()  # the modules whose weights are there only while they run

    def __init__(self, context: Context) -> None:
        self.group = context.device.new_group(context.world, str(context.settings.backend))
        try:
            super().__init__(context)
        except Exception:
            dist.destroy_process_group(self.group)
            raise

    def send(self, values_of: Callable[[int], list[Array]]) -> Received:
        """A backward pass through a loss whose gradients are these values, times the ranks."""
        ranks, model = self.world.size, self.model
        known = dict(zip(self.trainable, values_of(self.world.rank), strict=True))
        # DDP lays out its buckets by the order in which the first gradients that it sees appear.
        names = list(dict.fromkeys([*self.rehearsal.gradient_order, *known]))[::-1]
        inside = {block: [n for n in names if n.startswith(f"{block}.")] for block in self.blocks}
        outside = set(names).difference(*inside.values())

        def loss_of(own: list[str], blocks: Sequence[str] = ()) -> Tensor:
            loss = torch.zeros((), device=self.device.place)
            for name in own:
                weight = model.get_parameter(name)
                values = torch.from_numpy(known.pop(name) * ranks).view(weight.shape)
                loss = loss + (weight * values.to(weight)).sum()
            return sum((model.get_submodule(block)() for block in blocks), loss)

        with ExitStack() as stack:
            for table, keys in self.rehearsal.own_hooks:  # one that clips would change the sum
                stack.enter_context(_set_aside(table, keys))
            for block, own in inside.items():
                stack.enter_context(_forward_as(model.get_submodule(block), partial(loss_of, own)))
            rest = [name for name in names if name in outside]
            stack.enter_context(_forward_as(model, partial(loss_of, rest, self.blocks)))
            self.begin_step()
            self.module().backward()
        means = (self.whole(model.get_parameter(name).grad) for name in self.trainable)
        received = [np.round(mean.reshape(-1).astype(np.float32), _DIGITS) for mean in means]
        model.zero_grad()
        return Received(received, range(ranks))

    def whole(self, tensor: Tensor) -> Array:
        return as_array(tensor)

    @contextmanager
    def bare_exchange(self, settings: Settings) -> Iterator[list[Transfer]]:
        is_ours = settings.backend == self.settings.backend
        group = self.group if is_ours else self.device.new_group(self.world, str(settings.backend))
        yield self.transfers(settings, group)
        if not is_ours:
            dist.destroy_process_group(group)

    @abstractmethod
    def transfers(self, settings: Settings, group: Any) -> list[Transfer]: ...

    def close(self) -> None:
        self.world.barrier()  # a rank that hangs up early fails the others' last call
        del self.module
        dist.destroy_process_group(self.group)


@contextmanager
def _set_aside(hooks: dict[int, Any], keys: Sequence[int]) -> Iterator[None]:
    in_order = dict(hooks)
    for key in keys:
        hooks.pop(key, None)
    yield
    hooks.clear()
    hooks.update(in_order)


@contextmanager
def _forward_as(module: Any, forward: Callable[[], Tensor]) -> Iterator[None]:
    own = vars(module).get("forward")
    vars(module)["forward"] = forward
    yield
    del vars(module)["forward"]
    if own:
        vars(module)["forward"] = own
