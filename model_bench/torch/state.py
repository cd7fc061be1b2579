"""A model's optimizer, and all that a broadcast or a checkpoint carries of the two."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from allreduce_bench.cases.dtypes import Array
from model_bench.settings import Settings
from model_bench.torch.tasks import Tensor

_SLOTS = {"sgd": (), "momentum": ("momentum_buffer",), "adam": ("exp_avg", "exp_avg_sq")}


def as_array(tensor: Tensor) -> Array:
    """It may share the tensor's memory."""
    on_host = tensor.detach().cpu()
    array: Array = (on_host.float() if on_host.dtype is torch.bfloat16 else on_host).numpy()
    return array


class State:
    """In order: the trainable weights, the other variables, the step, and the optimizer's slots."""

    def __init__(self, model: Any, settings: Settings) -> None:
        self._model, self._settings = model, settings
        self._slots = _SLOTS[settings.optimizer]
        # A mask of -inf is a constant, and would pass for a model that has diverged.
        self._buffers = [name for name, b in model.named_buffers() if b.isfinite().all()]
        self.steps = 0

    def make_optimizer(self) -> None:
        """With its slots, which torch would make only in the first step."""
        weights, rate = self._trainable(), self._settings.rate
        if self._settings.optimizer == "adam":
            self._optimizer = torch.optim.Adam(weights, rate)
        else:
            self._optimizer = torch.optim.SGD(weights, rate, momentum=0.9 if self._slots else 0)
        for weight in weights:
            self._optimizer.state[weight] = {slot: torch.zeros_like(weight) for slot in self._slots}
        self._set_steps(0)

    def update(self) -> None:
        self._optimizer.step()
        self._optimizer.zero_grad()
        self.steps += 1

    def read(self, whole: Callable[[Tensor], Array]) -> list[Array]:
        return [*map(whole, self._variables()), np.array(self.steps), *map(whole, self._moments())]

    def read_before_optimizer(self, whole: Callable[[Tensor], Array]) -> list[Array]:
        variables = [whole(variable) for variable in self._variables()]
        zeros = [np.zeros_like(v) for _ in self._slots for v in variables[: len(self._trainable())]]
        return [*variables, np.array(self.steps), *zeros]

    def write(self, values: Sequence[Array], assign: Callable[[Tensor, Tensor], object]) -> None:
        variables = self._variables()
        others = [*values[: len(variables)], *values[len(variables) + 1 :]]
        self._set_steps(self.steps_in(values))
        with torch.no_grad():
            for tensor, array in zip(variables + self._moments(), others, strict=True):
                assign(tensor, torch.from_numpy(array))

    def steps_in(self, values: Sequence[Array]) -> int:
        return int(values[len(self._variables())])

    def _set_steps(self, steps: int) -> None:
        self.steps = steps
        for state in self._optimizer.state.values() if self._settings.optimizer == "adam" else ():
            state["step"] = torch.tensor(float(steps))

    def _trainable(self) -> list[Tensor]:
        return [weight for weight in self._model.parameters() if weight.requires_grad]

    def _variables(self) -> list[Tensor]:
        frozen = [weight for weight in self._model.parameters() if not weight.requires_grad]
        return [*self._trainable(), *frozen, *map(self._model.get_buffer, self._buffers)]

    def _moments(self) -> list[Tensor]:
        state = self._optimizer.state
        return [state[weight][slot] for slot in self._slots for weight in self._trainable()]
