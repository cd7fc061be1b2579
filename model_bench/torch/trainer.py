"""The Trainer for PyTorch, which by itself sends nothing: the `independent` strategy."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import SupportsFloat

import torch
from torch import nn

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.frameworks.loading import silenced_stderr
from allreduce_bench.units import counted
from allreduce_bench.world import World
from model_bench.datasets import Dataset
from model_bench.sampling import Assignment
from model_bench.settings import Settings
from model_bench.torch import feeds
from model_bench.torch.devices import CpuDevice
from model_bench.torch.dry_run import DryRun
from model_bench.torch.state import TrainingState, as_array
from model_bench.torch.tasks import Batch, Task, call_model, find_logits, first_trainable_weight
from model_bench.trainer import Configuration, ReceivedSum, Step, StepResult, Trainer

_PRECISION_BY_DTYPE = {
    torch.bfloat16: "bf16-weights",
    torch.float16: "fp16-weights",
    torch.float64: "fp64-weights",
}


@dataclass(frozen=True)
class Context:
    """What a trainer is built from."""

    settings: Settings
    world: World
    device: CpuDevice
    data: Dataset | None
    build_task: Callable[[], tuple[Task, DryRun]]


class TorchTrainer(Trainer):
    sums_gradients = False

    def __init__(self, context: Context) -> None:
        self.context, self.settings, self.device = context, context.settings, context.device
        self.world = context.world
        self.task, self.dry_run = context.build_task()
        self.model = self.task.model
        self.dtype = first_trainable_weight(self.model).dtype
        self.trainable = {k: w.shape for k, w in self.model.named_parameters() if w.requires_grad}
        self.state = TrainingState(self.model, self.settings)
        unused = len(self.trainable) - len(self.dry_run.gradient_order)
        self.configuration = Configuration(
            str(self.settings.backend) if self.sums_gradients else "none",
            self.task.shape,
            [shape.numel() for shape in self.trainable.values()],
            gradient_itemsize=self.dtype.itemsize,
            note=f"no gradient for {counted(unused, 'tensor')}" if unused else None,
            sequence_length=self.task.sequence_length,
            precision=_PRECISION_BY_DTYPE.get(self.dtype, self.settings.precision),
        )
        self._is_tracing = False
        self.module = self.distribute()
        self.state.make_optimizer()

    def distribute(self) -> nn.Module:
        """Put the model on its device, and return the module that a step calls."""
        return self.model.to(self.device.torch_device)

    @property
    def assignment(self) -> Assignment:
        world = self.world
        return Assignment([world.rank], world.size, self.sums_gradients, self.settings.batch_size)

    def synthetic_steps(self) -> Iterator[Step]:
        numbers = self.assignment.synthetic_samples(self.world.rank)
        return itertools.repeat(Step([self._to_device(self.task.samples(numbers))], len(numbers)))

    def real_steps(self, samples: Array) -> Iterator[Step]:
        data = self.context.data
        assert data
        return feeds.real_steps(data, samples, self.assignment, self.task.shape, self._to_device)

    def _to_device(self, batch: Batch) -> Batch:
        return batch.to(self.device.torch_device, self.dtype)

    def step(self, step: Step) -> StepResult:
        if not self._is_tracing:
            return self._train(step.batches[0])
        with torch.profiler.record_function(f"ProfilerStep#{self.state.steps}"):
            return self._train(step.batches[0])

    def _train(self, batch: Batch) -> StepResult:
        if self.sums_gradients:
            self.world.count_arrival()
        self.begin_step()
        with self._autocast():
            loss = self.task.loss(call_model(self.module, batch.inputs), batch)
        torch.autograd.backward(loss)
        computed_at = self.computed_at()
        self.state.update()
        share = loss.detach() / (self.world.size if self.sums_gradients else 1)
        return StepResult(share, computed_at)

    def _autocast(self) -> AbstractContextManager[object]:
        if self.settings.precision == "fp32":
            return nullcontext()
        return torch.autocast(self.device.torch_device.type, torch.bfloat16)

    def begin_step(self) -> None:
        self.device.begin_step()

    def computed_at(self) -> SupportsFloat:
        """Return when the backward pass that just ended would have, with no wait for others."""
        return self.device.now()

    def wait_for_devices(self) -> None:
        self.device.wait()

    def count_correct(self, step: Step) -> int:
        batch = step.batches[0]
        with torch.no_grad(), self._autocast():
            (scores,) = find_logits(call_model(self.model.eval(), batch.inputs))
        self.model.train()
        return int(((scores.argmax(1) == batch.targets) & (batch.weights > 0)).sum())

    def broadcast_state(self) -> None:
        values = self.snapshot()
        for array in values:
            self.world.broadcast_array(array.reshape(-1))
        self.restore(values)

    def weights(self) -> list[list[Array]]:
        return [[as_array(self.model.get_parameter(name)) for name in self.trainable]]

    def snapshot(self) -> list[Array]:
        return self.state.read()

    def restore(self, values: Sequence[Array]) -> None:
        self.state.write(values, torch.Tensor.copy_)

    @property
    def steps_taken(self) -> int:
        return self.state.steps

    def send_known_values(self, values_for: Callable[[int], list[Array]]) -> ReceivedSum | None:
        return None

    def without_communication(self) -> Trainer:
        return TorchTrainer(self.context)

    @contextmanager
    def tracing(self, folder: Path) -> Iterator[None]:
        with silenced_stderr():
            profile = torch.profiler.profile(record_shapes=True)
            profile.start()
        self._is_tracing = True
        try:
            yield
        finally:
            self._is_tracing = False
            with silenced_stderr():
                profile.stop()
        folder.mkdir(parents=True, exist_ok=True)
        profile.export_chrome_trace(str(folder / "steps.pt.trace.json"))
