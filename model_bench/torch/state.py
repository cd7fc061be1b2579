"""A model's optimizer, and the state of both that a broadcast or a checkpoint carries."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from allreduce_bench.cases.dtypes import Array
from model_bench.settings import Settings

_OPTIMIZER_SLOTS = {"sgd": (), "momentum": ("momentum_buffer",), "adam": ("exp_avg", "exp_avg_sq")}


def as_array(tensor: Tensor) -> Array:
    """Return the tensor as an array on the host, which may share its memory."""
    on_host = tensor.detach().cpu()
    array: Array = (on_host.float() if on_host.dtype is torch.bfloat16 else on_host).numpy()
    return array


class TrainingState:
    """The trainable weights, the other variables, the step and the optimizer's slots, in order."""

    _optimizer: torch.optim.Optimizer

    def __init__(self, model: nn.Module, settings: Settings) -> None:
        self._model, self._settings = model, settings
        self._slots = _OPTIMIZER_SLOTS[settings.optimizer]
        # A mask of -inf is a constant, and is left out so as not to look like divergence.
        self._buffers = [name for name, b in model.named_buffers() if b.isfinite().all()]
        self.steps = 0

    def make_optimizer(self) -> None:
        """Create the optimizer and its slots, which torch would create only in the first step."""
        weights, rate = self._trainable_weights(), self._settings.effective_learning_rate
        if self._settings.optimizer == "adam":
            self._optimizer = torch.optim.Adam(weights, rate)
        else:
            self._optimizer = torch.optim.SGD(weights, rate, momentum=0.9 if self._slots else 0)
        for weight in weights:
            self._optimizer.state[weight] = {slot: torch.zeros_like(weight) for slot in self._slots}
        self._set_steps(0)

    def update(self) -> None:
        """Take an optimizer step, and clear the gradients."""
        self._optimizer.step()
        self._optimizer.zero_grad()
        self.steps += 1

    def read(self, to_array: Callable[[Tensor], Array] = as_array) -> list[Array]:
        """Return a copy of the state."""
        tensors = [*self._variables(), torch.tensor(self.steps), *self._slot_tensors()]
        return [np.array(to_array(tensor), order="C") for tensor in tensors]

    def read_before_optimizer(self) -> list[Array]:
        """Return what `read` would, with zeros for the slots that do not exist yet."""
        variables = [np.array(as_array(variable), order="C") for variable in self._variables()]
        zeros = [
            np.zeros_like(v)
            for _ in self._slots
            for v in variables[: len(self._trainable_weights())]
        ]
        return [*variables, np.array(self.steps), *zeros]

    def write(self, values: Sequence[Array], assign: Callable[[Tensor, Tensor], object]) -> None:
        """Load what `read` returned, calling `assign(tensor, value)` for each tensor."""
        variables = self._variables()
        others = [*values[: len(variables)], *values[len(variables) + 1 :]]
        self._set_steps(self.steps_in(values))
        with torch.no_grad():
            for tensor, array in zip(variables + self._slot_tensors(), others, strict=True):
                assign(tensor, torch.from_numpy(array))

    def steps_in(self, values: Sequence[Array]) -> int:
        """Return the step count in what `read` returned."""
        return int(values[len(self._variables())])

    def _set_steps(self, steps: int) -> None:
        self.steps = steps
        for state in self._optimizer.state.values() if self._settings.optimizer == "adam" else ():
            state["step"] = torch.tensor(float(steps))

    def _trainable_weights(self) -> list[Tensor]:
        return [weight for weight in self._model.parameters() if weight.requires_grad]

    def _variables(self) -> list[Tensor]:
        frozen = [weight for weight in self._model.parameters() if not weight.requires_grad]
        return [*self._trainable_weights(), *frozen, *map(self._model.get_buffer, self._buffers)]

    def _slot_tensors(self) -> list[Tensor]:
        state = self._optimizer.state
        return [state[weight][slot] for slot in self._slots for weight in self._trainable_weights()]
