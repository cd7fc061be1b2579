"""The `fsdp` strategy: FSDP2, with a unit for each block of the model."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Literal, SupportsFloat

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from allreduce_bench.cases.dtypes import Array
from model_bench.settings import Settings
from model_bench.torch.models import errors_as_bad_input
from model_bench.torch.state import as_array
from model_bench.torch.synchronous import Synchronous
from model_bench.trainer import StandaloneTransfer, Step

_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class _RecordedCollective:
    """Wraps one of FSDP's collectives, to record a step's calls and the time spent in them."""

    def __init__(self, collective: Callable[..., dist.Work | None]) -> None:
        self._collective = collective
        self.reset()

    def reset(self) -> None:
        self.calls: list[tuple[int, torch.dtype]] = []  # the unsharded count and the dtype
        self.seconds = 0.0

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, **options: object
    ) -> dist.Work | None:
        self.calls.append((max(output_tensor.numel(), input_tensor.numel()), input_tensor.dtype))
        start = time.perf_counter()
        work = self._collective(output_tensor, input_tensor, **options)
        self.seconds += time.perf_counter() - start
        return work


class Fsdp(Synchronous):
    """Trains with FSDP2, and keeps the full state beside the shards until a step needs those.

    Weights gathered from shards are equal on all ranks even without a broadcast, so the broadcast
    and its check must work on the full state.
    """

    _full_state: list[Array] | None
    _shards_are_stale = False

    def distribute(self) -> nn.Module:
        self._full_state = self.state.read_before_optimizer()
        self.blocks = list(_find_blocks(self.model, self.dry_run.called))
        self._gathers = _RecordedCollective(_all_gather)
        self._reductions = _RecordedCollective(_reduce_scatter)
        in_bf16 = self.settings.precision == "bf16"
        policy = MixedPrecisionPolicy(torch.bfloat16 if in_bf16 else None, torch.float32)
        mesh = DeviceMesh.from_group(self.group, self.device.torch_device.type)

        def shard() -> None:
            with errors_as_bad_input("FSDP cannot shard this model", "Use --strategy allreduce"):
                for unit in [*map(self.model.get_submodule, self.blocks), self.model]:
                    sharded = fully_shard(unit, mesh=mesh, mp_policy=policy)
                    # torch's base classes for these are private, so ours only has their methods.
                    sharded.set_custom_all_gather(self._gathers)  # type: ignore[arg-type]
                    sharded.set_custom_reduce_scatter(self._reductions)  # type: ignore[arg-type]

        self.world.run_or_fail_all(shard)
        for module in self.model.modules():
            if in_bf16 and getattr(module, "running_mean", None) is not None:
                # Batch normalization wants its statistics in the dtype of its weights.
                module.running_mean = module.running_mean.bfloat16()
                module.running_var = module.running_var.bfloat16()
        notes = [self.configuration.note, self.device.name == "GPU" and "slow ranks are not sought"]
        self.configuration = replace(
            self.configuration,
            gradient_itemsize=4,
            fusion=f"units:{len(self.blocks) + 1}",
            note="; ".join(note for note in notes if note) or None,
        )
        return self.model

    def begin_step(self) -> None:
        self._load_shards()
        self._gathers.reset()
        self._reductions.reset()
        super().begin_step()

    def _load_shards(self) -> None:
        """Write a restored full state into the shards, and drop the full state."""
        if self._full_state and self._shards_are_stale:
            self.state.write(self._full_state, self._assign_shard)
        self._full_state, self._shards_are_stale = None, False

    def _assign_shard(self, tensor: Tensor, full: Tensor) -> None:
        if isinstance(tensor, DTensor):
            rows = -(-len(full) // self.world.size)
            tensor, full = tensor.to_local(), full[self.world.rank * rows :][:rows]
        tensor.copy_(full)

    def computed_at(self) -> SupportsFloat:
        """Return the time now less the time in collectives. On a GPU they overlap, so NaN."""
        if self.device.name == "GPU":
            return math.nan
        return time.time() - self._gathers.seconds - self._reductions.seconds

    def count_correct(self, step: Step) -> int:
        self._load_shards()
        correct = super().count_correct(step)
        assert isinstance(self.model, FSDPModule)
        self.model.reshard()  # With no backward pass, the root would stay gathered.
        return correct

    def full_array(self, tensor: Tensor) -> Array:
        return as_array(tensor.full_tensor() if isinstance(tensor, DTensor) else tensor)

    def weights(self) -> list[list[Array]]:
        if self._full_state:
            return [self._full_state[: len(self.trainable)]]
        return [[self.full_array(self.model.get_parameter(name)) for name in self.trainable]]

    def gather_state(self) -> None:
        if not self._full_state:
            self._full_state = self.state.read(self.full_array)

    def snapshot(self) -> list[Array]:
        assert self._full_state
        return self._full_state

    def restore(self, values: Sequence[Array]) -> None:
        self._full_state, self._shards_are_stale = list(values), True
        self.state.steps = self.state.steps_in(values)

    def transfers(self, settings: Settings, group: ProcessGroup) -> list[StandaloneTransfer]:
        """Return the all-gathers and reduce-scatters of the last step."""
        return [self._replay("gather", group), self._replay("reduce", group)]

    def _replay(self, kind: Literal["gather", "reduce"], group: ProcessGroup) -> StandaloneTransfer:
        """Return a transfer that repeats the recorded calls on buffers of zeros."""
        calls = list((self._gathers if kind == "gather" else self._reductions).calls)
        device, ranks = self.device.torch_device, self.world.size
        gathered = {(n, dtype): torch.zeros(n, dtype=dtype, device=device) for n, dtype in calls}
        shards = {(n, dtype): gathered[n, dtype].new_zeros(n // ranks) for n, dtype in calls}

        def run() -> None:
            for key in calls:
                if kind == "gather":
                    _all_gather(gathered[key], shards[key], group=group)
                else:
                    _reduce_scatter(shards[key], gathered[key], dist.ReduceOp.AVG, group=group)
            self.device.wait()

        return StandaloneTransfer(kind, sum(gathered[key].nbytes for key in calls), run)


def _find_blocks(model: nn.Module, called: set[str]) -> Iterator[str]:
    """Yield the members of the model's outermost module lists that run and share no weights."""
    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))

    def search(prefix: str, module: nn.Module) -> Iterator[str]:
        for name, child in module.named_children():
            is_list = isinstance(module, nn.ModuleList | nn.Sequential)
            weights = list(child.parameters())
            owns_weights = weights and all(uses[id(weight)] == 1 for weight in weights)
            if is_list and prefix + name in called and owns_weights:
                yield prefix + name
            else:
                yield from search(f"{prefix}{name}.", child)

    return search("", model)
