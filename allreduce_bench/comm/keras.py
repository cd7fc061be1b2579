"""Data-parallel `model.fit` for Keras 3, on its TensorFlow or PyTorch backend."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import keras
import numpy as np

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.cases.fusion import buckets
from allreduce_bench.comm.communicator import Communicator
from allreduce_bench.errors import BadInput

__all__ = ["BroadcastVariables", "DistributedOptimizer"]

Tensor = Any
_BUCKET_BYTES = 16 << 20
_SAMPLES = 256  # of each variable, to compare
_MARK = "_averages_gradients"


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
    communicator, apply = comm or _whole_job(), optimizer.apply

    def apply_mean(grads: Sequence[Tensor], trainable_variables: Any = None) -> Any:
        return apply(_means(communicator, list(grads)), trainable_variables)

    optimizer.apply = apply_mean
    setattr(optimizer, _MARK, True)
    return optimizer


class BroadcastVariables(keras.callbacks.Callback):  # type: ignore[misc]
    """Gives every rank the root's weights and optimizer state, as training begins.

    It then makes sure that the weights stay equal: after the first batch, and after each epoch.
    """

    def __init__(self, root: int = 0, comm: Communicator | None = None) -> None:
        super().__init__()
        self._root, self._comm = root, comm or _whole_job()
        self._has_begun = False
        self._after_batch: list[Callable[[], None]] = []

    def on_train_begin(self, logs: Any = None) -> None:
        self._has_begun = False
        if hasattr(getattr(self.model.optimizer, "inner_optimizer", None), _MARK):
            raise BadInput(
                "the loss is scaled around DistributedOptimizer, so ranks would skip different "
                "steps. Use DistributedOptimizer(keras.optimizers.LossScaleOptimizer(optimizer))"
            )

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        """Not in `on_train_begin`, where another callback may yet restore a backup."""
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
            self._after_batch.pop()()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._require_equal()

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
            values = np.array(keras.ops.convert_to_numpy(variable), order="C")
            variable.assign(self._comm.broadcast(values, self._root))


def _scales_loss(optimizer: Any) -> bool:
    return isinstance(optimizer, keras.optimizers.LossScaleOptimizer)


def _means(comm: Communicator, gradients: list[Tensor]) -> list[Tensor]:
    present = [gradient for gradient in gradients if gradient is not None]
    if comm.size == 1 or not present:
        return gradients

    def average(*tensors: Tensor) -> list[Array]:
        return _average(
            comm, [np.asarray(keras.ops.convert_to_numpy(t), order="C") for t in tensors]
        )

    if keras.backend.backend() == "tensorflow":
        means = iter(_in_a_graph(average, present))
    else:
        means = map(keras.ops.convert_to_tensor, average(*present))
    return [None if gradient is None else next(means) for gradient in gradients]


def _in_a_graph(average: Callable[..., list[Array]], gradients: list[Tensor]) -> list[Tensor]:
    import tensorflow as tf
    from tensorflow.python.ops.control_flow_util import GraphOrParentsInXlaContext

    if GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph()):
        raise BadInput("XLA cannot compile the exchange of gradients. Pass jit_compile=False")
    dense = [tf.convert_to_tensor(gradient) for gradient in gradients]  # an embedding's is sparse
    means = tf.nest.flatten(tf.numpy_function(average, dense, [tensor.dtype for tensor in dense]))
    return [tf.ensure_shape(mean, like.shape) for mean, like in zip(means, dense, strict=True)]


def _average(comm: Communicator, arrays: list[Array]) -> list[Array]:
    """Inside a host a call costs less than a copy into a bucket. Between hosts it costs more."""
    if comm.local_size == comm.size:
        return [comm.allreduce(array, "avg", np.empty_like(array)) for array in arrays]
    means: dict[int, Array] = {}
    for dtype in dict.fromkeys(array.dtype for array in arrays):
        alike = [index for index, array in enumerate(arrays) if array.dtype == dtype]
        for bucket in buckets([arrays[index].nbytes for index in alike], _BUCKET_BYTES):
            members = [alike[place] for place in bucket]
            flat = comm.allreduce(np.concatenate([arrays[i].reshape(-1) for i in members]), "avg")
            parts = np.split(flat, np.cumsum([arrays[i].size for i in members])[:-1])
            means |= {
                i: part.reshape(arrays[i].shape) for i, part in zip(members, parts, strict=True)
            }
    return [means[index] for index in range(len(arrays))]
