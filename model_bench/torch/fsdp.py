"""The `fsdp` strategy: FSDP2, with a unit for each block of the model."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, SupportsFloat

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from allreduce_bench.cases.dtypes import Array
from model_bench.settings import Settings
from model_bench.torch.models import refusing
from model_bench.torch.state import as_array
from model_bench.torch.synchronous import Synchronous
from model_bench.torch.tasks import Tensor
from model_bench.trainer import Step, Transfer

_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class Fsdp(Synchronous):
    """Weights gathered from shards are equal on all ranks even with no broadcast. So the whole
    state is kept until a step needs the shards, and the broadcast and its check see that.
    """

    _whole_state: list[Array] | None
    _shards_are_stale = False

    def distribute(self) -> Any:
        self._whole_state = self.state.read_before_optimizer(
            lambda t: np.array(as_array(t), order="C")
        )
        self.blocks = list(_blocks_of(self.model, self.rehearsal.called))
        self._gathers, self._reductions = _Watched(_all_gather), _Watched(_reduce_scatter)
        in_bf16 = self.settings.precision == "bf16"
        policy = MixedPrecisionPolicy(torch.bfloat16 if in_bf16 else None, torch.float32)
        mesh = DeviceMesh.from_group(self.group, self.device.place.type)

        def shard() -> None:
            with refusing("FSDP cannot shard this model", "Use --strategy allreduce"):
                for unit in [*map(self.model.get_submodule, self.blocks), self.model]:
                    fully_shard(unit, mesh=mesh, mp_policy=policy)
                    unit.set_custom_all_gather(self._gathers)
                    unit.set_custom_reduce_scatter(self._reductions)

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
        if self._whole_state and self._shards_are_stale:
            self.state.write(self._whole_state, self._assign)
        self._whole_state, self._shards_are_stale = None, False

    def _assign(self, tensor: Tensor, whole: Tensor) -> None:
        if isinstance(tensor, DTensor):
            rows = -(-len(whole) // self.world.size)
            tensor, whole = tensor.to_local(), whole[self.world.rank * rows :][:rows]
        tensor.copy_(whole)

    def computed_at(self) -> SupportsFloat:
        """On a GPU the waits are on other streams, and cannot be told from the computing."""
        if self.device.name == "GPU":
            return math.nan
        return time.time() - self._gathers.seconds - self._reductions.seconds

    def count_correct(self, step: Step) -> int:
        self._load_shards()
        correct = super().count_correct(step)
        self.model.reshard()  # with no backward pass, the root would stay gathered
        return correct

    def whole(self, tensor: Tensor) -> Array:
        return as_array(tensor.full_tensor() if isinstance(tensor, DTensor) else tensor)

    def weights(self) -> list[list[Array]]:
        if self._whole_state:
            return [self._whole_state[: len(self.trainable)]]
        return [[self.whole(self.model.get_parameter(name)) for name in self.trainable]]

    def collect(self) -> None:
        if not self._whole_state:
            self._whole_state = self.state.read(lambda t: np.array(self.whole(t), order="C"))

    def snapshot(self) -> list[Array]:
        assert self._whole_state
        return self._whole_state

    def restore(self, values: Sequence[Array]) -> None:
        self._whole_state, self._shards_are_stale = list(values), True
        self.state.steps = self.state.steps_in(values)

    def transfers(self, settings: Settings, group: Any) -> list[Transfer]:
        """Those of the last step."""
        return [
            self._replay("gather", self._gathers, group),
            self._replay("reduce", self._reductions, group),
        ]

    def _replay(self, kind: Any, watched: "_Watched", group: Any) -> Transfer:
        calls, place = list(watched.calls), self.device.place
        wholes = {
            (count, dtype): torch.zeros(count, dtype=dtype, device=place) for count, dtype in calls
        }
        shards = {
            key: torch.zeros_like(whole[: len(whole) // self.world.size])
            for key, whole in wholes.items()
        }

        def run() -> None:
            for key in calls:
                if kind == "gather":
                    _all_gather(wholes[key], shards[key], group=group)
                else:
                    _reduce_scatter(shards[key], wholes[key], dist.ReduceOp.AVG, group=group)
            self.device.wait()

        return Transfer(kind, sum(wholes[key].nbytes for key in calls), run)


class _Watched:
    """One of FSDP's collectives, which notes a step's calls and how long they held it up."""

    def __init__(self, collective: Callable[..., Any]) -> None:
        self._collective = collective
        self.reset()

    def reset(self) -> None:
        self.calls: list[tuple[int, Any]] = []  # each one's whole count, and its dtype
        self.seconds = 0.0

    def allocate(self, size: Sequence[int], *, dtype: Any, device: Any) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **options: Any) -> Any:
        self.calls.append((max(output_tensor.numel(), input_tensor.numel()), input_tensor.dtype))
        start = time.perf_counter()
        work = self._collective(output_tensor, input_tensor, **options)
        self.seconds += time.perf_counter() - start
        return work


def _blocks_of(model: Any, called: set[str]) -> Iterator[str]:
    """The members of its outermost lists of modules, which run and share no weights."""
    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))

    def search(prefix: str, module: Any) -> Iterator[str]:
        for name, child in module.named_children():
            is_listed = (
                isinstance(module, nn.ModuleList | nn.Sequential) and prefix + name in called
            )
            weights = list(child.parameters())
            if is_listed and weights and all(uses[id(weight)] == 1 for weight in weights):
                yield prefix + name
            else:
                yield from search(f"{prefix}{name}.", child)

    return search("", model)
