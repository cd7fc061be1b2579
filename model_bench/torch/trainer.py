"""The Trainer for PyTorch, which by itself sends nothing: the `independent` strategy."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, SupportsFloat

import numpy as np
import torch

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.frameworks.loading import quietly
from allreduce_bench.units import counted
from allreduce_bench.world import World
from model_bench.datasets import Dataset
from model_bench.sampling import Assignment
from model_bench.settings import Settings
from model_bench.torch import feeds
from model_bench.torch.devices import Cpu
from model_bench.torch.rehearsal import Rehearsal
from model_bench.torch.state import State, as_array
from model_bench.torch.tasks import Batch, Task, call, first_weight, scores_in
from model_bench.trainer import Configuration, Received, Step, StepResult, Trainer

_OTHER_WEIGHTS = {
    torch.bfloat16: "bf16-weights",
    torch.float16: "fp16-weights",
    torch.float64: "fp64-weights",
}


@dataclass(frozen=True)
class Context:
    settings: Settings
    world: World
    device: Cpu
    data: Dataset | None
    prepare: Callable[[], tuple[Task, Rehearsal]]


class TorchTrainer(Trainer):
    sums_gradients = False

    def __init__(self, context: Context) -> None:
        self.context, self.settings, self.device = context, context.settings, context.device
        self.task, self.rehearsal = context.prepare()
        self.model = self.task.model
        self.dtype = first_weight(self.model).dtype
        self.trainable = {k: w.shape for k, w in self.model.named_parameters() if w.requires_grad}
        self.state = State(self.model, self.settings)
        unused = len(self.trainable) - len(self.rehearsal.gradient_order)
        self.configuration = Configuration(
            str(self.settings.backend) if self.sums_gradients else "none",
            self.task.shape,
            [shape.numel() for shape in self.trainable.values()],
            gradient_itemsize=self.dtype.itemsize,
            note=f"no gradient for {counted(unused, 'tensor')}" if unused else None,
            sequence_length=self.task.sequence_length,
            precision=_OTHER_WEIGHTS.get(self.dtype, self.settings.precision),
        )
        self._is_tracing = False
        self.module = self.distribute()
        self.state.make_optimizer()

    def distribute(self) -> Any:
        """Put the model on its device, and return what a step calls."""
        return self.model.to(self.device.place)

    @property
    def world(self) -> World:
        return self.context.world

    @property
    def assignment(self) -> Assignment:
        world = self.world
        return Assignment([world.rank], world.size, self.sums_gradients, self.settings.batch_size)

    def synthetic_steps(self) -> Iterator[Step]:
        numbers = self.assignment.synthetic_samples(self.world.rank)
        return itertools.repeat(Step([self._placed(self.task.samples(numbers))], len(numbers)))

    def real_steps(self, samples: Array) -> Iterator[Step]:
        data = self.context.data
        assert data
        return feeds.real_steps(data, samples, self.assignment, self.task.shape, self._placed)

    def _placed(self, batch: Batch) -> Batch:
        return batch.on(self.device.place, self.dtype)

    def step(self, step: Step) -> StepResult:
        if not self._is_tracing:
            return self._train(step.batches[0])
        with torch.profiler.record_function(f"ProfilerStep#{self.state.steps}"):
            return self._train(step.batches[0])

    def _train(self, batch: Batch) -> StepResult:
        if self.sums_gradients:
            self.world.arrive()
        self.begin_step()
        with self._precision():
            loss = self.task.loss(call(self.module, batch.inputs), batch)
        loss.backward()
        computed_at = self.computed_at()
        self.state.update()
        return StepResult(
            loss.detach() / (self.world.size if self.sums_gradients else 1), computed_at
        )

    def _precision(self) -> Any:
        if self.settings.precision == "fp32":
            return nullcontext()
        return torch.autocast(self.device.place.type, torch.bfloat16)

    def begin_step(self) -> None:
        self.device.begin_step()

    def computed_at(self) -> SupportsFloat:
        """Asked as the backward pass ends: when it would have, with no wait for other ranks."""
        return self.device.now()

    def wait_for_devices(self) -> None:
        self.device.wait()

    def count_correct(self, step: Step) -> int:
        batch = step.batches[0]
        with torch.no_grad(), self._precision():
            (scores,) = scores_in(call(self.model.eval(), batch.inputs))
        self.model.train()
        return int(((scores.argmax(1) == batch.targets) & (batch.weights > 0)).sum())

    def synchronise(self) -> None:
        values = self.snapshot()
        for array in values:
            self.world.broadcast_array(array.reshape(-1))
        self.restore(values)

    def weights(self) -> list[list[Array]]:
        return [[as_array(self.model.get_parameter(name)) for name in self.trainable]]

    def snapshot(self) -> list[Array]:
        return self.state.read(lambda tensor: np.array(as_array(tensor), order="C"))

    def restore(self, values: Sequence[Array]) -> None:
        self.state.write(values, lambda tensor, whole: tensor.copy_(whole))

    @property
    def steps_taken(self) -> int:
        return self.state.steps

    def send(self, values_of: Callable[[int], list[Array]]) -> Received | None:
        return None

    def without_communication(self) -> Trainer:
        return TorchTrainer(self.context)

    @contextmanager
    def tracing(self, folder: Path) -> Iterator[None]:
        with quietly():
            profile = torch.profiler.profile(record_shapes=True)
            profile.start()
        self._is_tracing = True
        try:
            yield
        finally:
            self._is_tracing = False
            with quietly():
                profile.stop()
        folder.mkdir(parents=True, exist_ok=True)
        profile.export_chrome_trace(str(folder / "steps.pt.trace.json"))
