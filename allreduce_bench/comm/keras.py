"""Data-parallel `model.fit` for Keras 3, on its TensorFlow or PyTorch backend."""

from collections.abc import Callable
from functools import cache
from typing import Any

import keras
import numpy as np

from allreduce_bench.comm.communicator import Communicator
from allreduce_bench.comm.keras_epochs import SharedLogs, as_array
from allreduce_bench.comm.keras_gradients import MeanGradients
from allreduce_bench.comm.keras_stages import Stage, meet
from allreduce_bench.errors import BadInput

__all__ = ["BroadcastVariables", "DistributedOptimizer"]

_SAMPLES = 256  # of each variable, to compare
_MARK = "_averaging_communicator"


@cache
def _whole_job() -> Communicator:
    return Communicator()


def DistributedOptimizer(optimizer: Any, comm: Communicator | None = None) -> Any:
    """The optimizer to compile with: this one, made to apply the mean of all ranks' gradients.

    It keeps its class, so a saved model loads where this package is not installed.
    """
    if keras.backend.backend() not in ("tensorflow", "torch"):
        raise BadInput(
            f"Keras' {keras.backend.backend()} backend is not supported. Set KERAS_BACKEND to "
            "tensorflow or torch"
        )
    optimizer = keras.optimizers.get(optimizer)
    if hasattr(optimizer, _MARK):
        raise BadInput("this optimizer already averages its gradients. Wrap it only once")
    # Left to `compile`, loss scaling would come first, and skip a step on some ranks only.
    if keras.config.dtype_policy().name == "mixed_float16" and not _scales_loss(optimizer):
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
    communicator = comm or _whole_job()
    optimizer.apply = MeanGradients(optimizer, communicator).apply
    setattr(optimizer, _MARK, communicator)
    return optimizer


class BroadcastVariables(keras.callbacks.Callback):  # type: ignore[misc]
    """Gives every rank the root's weights and optimizer state, as training begins.

    It then makes sure that the weights stay equal: after the first batch, and after each epoch.
    At each epoch's end it makes the metrics and the non-trainable weights those of all ranks.
    """

    def __init__(self, root: int = 0, comm: Communicator | None = None) -> None:
        super().__init__()
        self._root, self._comm = root, comm or _whole_job()
        self._stepping = self._comm
        self._logs: SharedLogs | None = None
        self._has_begun = False
        self._after_batch: list[Callable[[], None]] = []

    def on_train_begin(self, logs: Any = None) -> None:
        self._has_begun = False
        if hasattr(getattr(self.model.optimizer, "inner_optimizer", None), _MARK):
            raise BadInput(
                "the loss is scaled around DistributedOptimizer, so ranks would skip different "
                "steps. Use DistributedOptimizer(keras.optimizers.LossScaleOptimizer(optimizer))"
            )
        # A rank that is out of batches must meet those that still step, so on their communicator.
        self._stepping = getattr(self.model.optimizer, _MARK, self._comm)
        self._logs = SharedLogs(self.model, self._stepping)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        """Not in `on_train_begin`, where another callback may yet restore a backup."""
        if self._logs:
            self._logs.expect(Stage.LAST_BATCH_END)
        if self._has_begun:
            return
        model, self._has_begun, self._after_batch = self.model, True, [self._require_equal]
        is_built = all(layer.built for layer in model._flatten_layers())
        if not self._comm.allreduce(np.array(is_built, np.int8), "min"):
            # A model with no input shape has its variables only after its first batch.
            self._after_batch.append(self._broadcast)
            return
        if not model.optimizer.built:  # the root's may be, from a checkpoint
            model.optimizer.build(model.trainable_variables)
        self._broadcast()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._after_batch:
            meet(self._stepping, Stage.BATCH_END)
            self._after_batch.pop()()

    def on_test_begin(self, logs: Any = None) -> None:
        if self._logs:
            self._logs.expect(Stage.VALIDATION_END)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if not meet(self._stepping, Stage.EPOCH_END):  # the others have only just validated
            meet(self._stepping, Stage.EPOCH_END)
        self._require_equal()

    def on_train_end(self, logs: Any = None) -> None:
        if self._logs:
            self._logs.remove()
        self._logs = None
        meet(self._stepping, Stage.TRAINING_END)

    def _require_equal(self) -> None:
        """Nearly: hosts with different processors may round an update differently."""
        flats = (np.ravel(keras.ops.convert_to_numpy(v)) for v in self.model.trainable_variables)
        samples = [flat[:: max(1, flat.size // _SAMPLES)].astype(np.float64) for flat in flats]
        least = np.concatenate([[0.0], *samples])
        most = self._comm.allreduce(least.copy(), "max")
        if not np.allclose(self._comm.allreduce(least, "min"), most, 1e-4, 1e-6, equal_nan=True):
            raise BadInput(
                "the ranks' weights have drifted apart. Compile the model with the optimizer that "
                "DistributedOptimizer returns, also after loading or copying one, and give every "
                "rank the same learning rate"
            )

    def _broadcast(self) -> None:
        # Not `model.variables`: each rank keeps its own dropout seeds.
        for variable in (*self.model.weights, *self.model.optimizer.variables):
            variable.assign(self._comm.broadcast(as_array(variable), self._root))


def _scales_loss(optimizer: Any) -> bool:
    return isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
