"""Data-parallel `model.fit` for Keras 3, on its TensorFlow or PyTorch backend."""

from collections.abc import Callable
from functools import cache

import keras
import numpy as np
from keras.optimizers import LossScaleOptimizer, Optimizer

from allreduce_bench.comm.communicator import Communicator
from allreduce_bench.comm.keras.gradients import GradientAverager
from allreduce_bench.comm.keras.metrics import MetricsHooks, as_array
from allreduce_bench.comm.keras.stages import Stage, all_at_stage
from allreduce_bench.errors import BadInput

__all__ = ["BroadcastVariables", "DistributedOptimizer"]

_SAMPLES = 256  # how many values of each variable the ranks compare
_MARK = "_averaging_communicator"  # the attribute that DistributedOptimizer sets
_default_communicator = cache(Communicator)


def DistributedOptimizer(optimizer: Optimizer | str, comm: Communicator | None = None) -> Optimizer:
    """Return the optimizer to compile with: this one, changed to apply the ranks' mean gradients.

    It keeps its class, so a saved model loads where this package is not installed.
    """
    if keras.backend.backend() not in ("tensorflow", "torch"):
        raise BadInput(
            f"Keras' {keras.backend.backend()} backend is not supported. Set KERAS_BACKEND to "
            "tensorflow or torch"
        )
    wrapped = keras.optimizers.get(optimizer)
    if hasattr(wrapped, _MARK):
        raise BadInput("this optimizer already averages its gradients. Wrap it only once")
    # Left to `compile`, loss scaling would come first, and skip a step on some ranks only.
    needs_scaling = keras.config.dtype_policy().name == "mixed_float16"
    if needs_scaling and not isinstance(wrapped, LossScaleOptimizer):
        wrapped = LossScaleOptimizer(wrapped)
    communicator = comm or _default_communicator()
    wrapped.apply = GradientAverager(wrapped, communicator).apply
    setattr(wrapped, _MARK, communicator)
    return wrapped


class BroadcastVariables(keras.callbacks.Callback):  # type: ignore[misc]
    """A callback that gives every rank the root's weights and optimizer state as training begins.

    It then checks that the weights stay equal: after the first batch, and after each epoch.
    At each epoch's end it combines the metrics and the non-trainable weights of all ranks.
    """

    def __init__(self, root: int = 0, comm: Communicator | None = None) -> None:
        super().__init__()
        self._root, self._comm = root, comm or _default_communicator()
        self._step_comm = self._comm
        self._hooks: MetricsHooks | None = None
        self._has_begun = False
        self._after_batch: list[Callable[[], None]] = []

    def on_train_begin(self, logs: object = None) -> None:
        self._has_begun = False
        if hasattr(getattr(self.model.optimizer, "inner_optimizer", None), _MARK):
            raise BadInput(
                "the loss is scaled around DistributedOptimizer, so ranks would skip different "
                "steps. Use DistributedOptimizer(keras.optimizers.LossScaleOptimizer(optimizer))"
            )
        # A rank that is out of batches must use the communicator of those that still step.
        self._step_comm = getattr(self.model.optimizer, _MARK, self._comm)
        self._hooks = MetricsHooks(self.model, self._step_comm)

    def on_epoch_begin(self, epoch: int, logs: object = None) -> None:
        """Broadcast once. In `on_train_begin`, another callback might yet restore a backup."""
        if self._hooks:
            self._hooks.combine_next_logs(Stage.LAST_BATCH_END)
        if self._has_begun:
            return
        model, self._has_begun = self.model, True
        self._after_batch = [self._require_equal_weights]
        is_built = all(layer.built for layer in model._flatten_layers())
        if not self._comm.allreduce(np.array(is_built, np.int8), "min"):
            # A model with no input shape has its variables only after its first batch.
            self._after_batch.append(self._broadcast_variables)
            return
        if not model.optimizer.built:  # the root's may already be, from a checkpoint
            model.optimizer.build(model.trainable_variables)
        self._broadcast_variables()

    def on_train_batch_end(self, batch: int, logs: object = None) -> None:
        if self._after_batch:
            all_at_stage(self._step_comm, Stage.BATCH_END)
            self._after_batch.pop()()

    def on_test_begin(self, logs: object = None) -> None:
        if self._hooks:
            self._hooks.combine_next_logs(Stage.VALIDATION_END)

    def on_epoch_end(self, epoch: int, logs: object = None) -> None:
        if not all_at_stage(self._step_comm, Stage.EPOCH_END):  # the others were still validating
            all_at_stage(self._step_comm, Stage.EPOCH_END)
        self._require_equal_weights()

    def on_train_end(self, logs: object = None) -> None:
        if self._hooks:
            self._hooks.remove()
        self._hooks = None
        all_at_stage(self._step_comm, Stage.TRAINING_END)

    def _require_equal_weights(self) -> None:
        """Compare samples of the weights, within a tolerance: processors may round differently."""
        flats = (np.ravel(keras.ops.convert_to_numpy(v)) for v in self.model.trainable_variables)
        samples = [flat[:: max(1, flat.size // _SAMPLES)].astype(np.float64) for flat in flats]
        lowest = np.concatenate([[0.0], *samples])
        highest = self._comm.allreduce(lowest.copy(), "max")
        self._comm.allreduce(lowest, "min")
        if not np.allclose(lowest, highest, 1e-4, 1e-6, equal_nan=True):
            raise BadInput(
                "the ranks' weights have drifted apart. Compile the model with the optimizer that "
                "DistributedOptimizer returns, also after loading or copying one, and give every "
                "rank the same learning rate"
            )

    def _broadcast_variables(self) -> None:
        # Not `model.variables`: each rank keeps its own dropout seeds.
        for variable in (*self.model.weights, *self.model.optimizer.variables):
            variable.assign(self._comm.broadcast(as_array(variable), self._root))
