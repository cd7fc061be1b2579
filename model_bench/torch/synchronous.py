"""What DDP and FSDP share: a process group, and a known sum sent along their own path."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from allreduce_bench.cases.dtypes import Array
from model_bench.settings import Settings
from model_bench.torch.dry_run import HookTable
from model_bench.torch.state import as_array
from model_bench.torch.trainer import Context, TorchTrainer
from model_bench.trainer import ReceivedSum, StandaloneTransfer

_ROUNDING_DIGITS = 3  # DDP averages by multiplying with 1/ranks, which is not exact


class Synchronous(TorchTrainer):
    """A trainer whose ranks average their gradients in every step."""

    sums_gradients = True
    blocks: Sequence[str] = ()  # modules whose full weights exist only while they run

    def __init__(self, context: Context) -> None:
        self.group = context.device.new_group(context.world, str(context.settings.backend))
        try:
            super().__init__(context)
        except Exception:
            dist.destroy_process_group(self.group)
            raise

    def send_known_values(self, values_for: Callable[[int], list[Array]]) -> ReceivedSum:
        """Run a backward pass through a loss whose gradients are the values times the ranks."""
        ranks, model = self.world.size, self.model
        known = dict(zip(self.trainable, values_for(self.world.rank), strict=True))
        # DDP lays out its buckets by the order in which the first gradients that it sees appear.
        names = list(dict.fromkeys([*self.dry_run.gradient_order, *known]))[::-1]
        inside = {block: [n for n in names if n.startswith(f"{block}.")] for block in self.blocks}
        outside = set(names).difference(*inside.values())

        def linear_loss(own: list[str], blocks: Sequence[str] = ()) -> Tensor:
            """Return a loss over these weights and blocks, whose gradients are the known values."""
            loss = torch.zeros((), device=self.device.torch_device)
            for name in own:
                weight = model.get_parameter(name)
                values = torch.from_numpy(known.pop(name) * ranks).view(weight.shape)
                loss = loss + (weight * values.to(weight)).sum()
            return sum((model.get_submodule(block)() for block in blocks), loss)

        with ExitStack() as stack:
            for table, keys in self.dry_run.model_hooks:  # A clipping hook would change the sum.
                stack.enter_context(_hooks_removed(table, keys))
            for block, own in inside.items():
                submodule = model.get_submodule(block)
                stack.enter_context(_forward_replaced(submodule, partial(linear_loss, own)))
            rest = [name for name in names if name in outside]
            stack.enter_context(_forward_replaced(model, partial(linear_loss, rest, self.blocks)))
            self.begin_step()
            self.module().backward()
        received = []
        for name in self.trainable:
            gradient = model.get_parameter(name).grad
            assert gradient is not None
            mean = self.full_array(gradient).reshape(-1).astype(np.float32)
            received.append(np.round(mean, _ROUNDING_DIGITS))
        model.zero_grad()
        return ReceivedSum(received, range(ranks))

    def full_array(self, tensor: Tensor) -> Array:
        """Return the whole tensor as an array, gathering it if it is sharded."""
        return as_array(tensor)

    @contextmanager
    def standalone_transfers(self, settings: Settings) -> Iterator[list[StandaloneTransfer]]:
        is_same = settings.backend == self.settings.backend
        group = self.group if is_same else self.device.new_group(self.world, str(settings.backend))
        yield self.transfers(settings, group)
        if not is_same:
            dist.destroy_process_group(group)

    @abstractmethod
    def transfers(self, settings: Settings, group: dist.ProcessGroup) -> list[StandaloneTransfer]:
        """Return a step's transfers over `group`, to run without training."""

    def close(self) -> None:
        self.world.barrier()  # A rank that disconnects early would fail the others' last call.
        del self.module
        dist.destroy_process_group(self.group)


@contextmanager
def _hooks_removed(hooks: HookTable, keys: Sequence[int]) -> Iterator[None]:
    original = dict(hooks)
    for key in keys:
        hooks.pop(key, None)
    yield
    hooks.clear()
    hooks.update(original)


@contextmanager
def _forward_replaced(module: nn.Module, forward: Callable[[], Tensor]) -> Iterator[None]:
    own = vars(module).get("forward")
    vars(module)["forward"] = forward
    yield
    del vars(module)["forward"]
    if own:
        vars(module)["forward"] = own
