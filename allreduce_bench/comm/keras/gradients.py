"""Applying the mean of all ranks' gradients with a Keras optimizer."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from allreduce_bench.cases.dtypes import Array, dtype_named
from allreduce_bench.cases.fusion import buckets
from allreduce_bench.comm.communicator import Communicator
from allreduce_bench.comm.keras.stages import Stage, all_at_stage
from allreduce_bench.errors import BadInput

_BUCKET_BYTES = 16 << 20
_ON_TENSORFLOW = keras.backend.backend() == "tensorflow"
if _ON_TENSORFLOW:
    import tensorflow as tf


class GradientAverager:
    """A replacement for an optimizer's `apply`, which first averages the gradients over the ranks.

    Gradients are matched by their variable's index in the optimizer. A rank that has none for a
    variable counts as zero, and a variable for which no rank has one is left alone. Below, `own` is
    this rank's gradients by index, and `given` the indices of the variables that it passed.
    """

    def __init__(self, optimizer: keras.Optimizer, comm: Communicator) -> None:
        self._comm, self._optimizer, self._keras_apply = comm, optimizer, optimizer.apply

    def apply(self, grads: Sequence[Any], trainable_variables: Any = None) -> None:
        optimizer, grads = self._optimizer, list(grads)
        known = optimizer._trainable_variables if optimizer.built else []
        variables = list(known if trainable_variables is None else trainable_variables)
        if self._comm.size == 1 or len(grads) != len(variables) or not (known or variables):
            self._keras_apply(grads, trainable_variables)  # which also reports bad arguments
            return
        if not optimizer.built:
            with keras.name_scope(optimizer.name, caller=optimizer):
                optimizer.build(variables)
            optimizer.built = True
        optimizer._check_variables_are_known(variables)
        own: dict[int, Any] = {}
        given = [optimizer._get_variable_index(variable) for variable in variables]
        for gradient, index in zip(grads, given, strict=True):
            if gradient is not None:  # on TensorFlow, that of an embedding is sparse
                dense = tf.convert_to_tensor(gradient) if _ON_TENSORFLOW else gradient
                own[index] = own[index] + dense if index in own else dense
        if _ON_TENSORFLOW and not tf.executing_eagerly():
            self._apply_in_a_graph(own, given)
        else:
            self._apply_arrays(self._mean_gradients(own), given)

    def _apply_in_a_graph(self, own: dict[int, Any], given: list[int]) -> None:
        """Trace the step. It runs eagerly if others have gradients that this graph cannot hold."""
        from tensorflow.python.ops.control_flow_util import GraphOrParentsInXlaContext

        if GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph()):
            raise BadInput("XLA cannot compile the exchange of gradients. Pass jit_compile=False")
        for_eager_step: list[dict[int, Array]] = []

        def exchange(*gradients: Array) -> list[Array]:
            means = self._mean_gradients(dict(zip(own, gradients, strict=True)))
            fits_graph = bool(own) and len(means) == len(own)
            if not fits_graph:
                for_eager_step.append(means)
            return [np.array(fits_graph), *(means[index] for index in own)]

        dtypes = [tf.bool, *(gradient.dtype for gradient in own.values())]
        fits_graph, *means = tf.nest.flatten(tf.numpy_function(exchange, [*own.values()], dtypes))
        shaped = {i: tf.ensure_shape(m, own[i].shape) for i, m in zip(own, means, strict=True)}

        def apply_in_graph() -> None:
            if shaped:
                self._apply_tensors(shaped, given)

        def apply_eagerly() -> None:
            tf.py_function(lambda: self._apply_arrays(for_eager_step.pop(), given), [], [])

        if len(own) == len(self._optimizer._trainable_variables):
            apply_in_graph()
        else:
            tf.cond(tf.ensure_shape(fits_graph, ()), apply_in_graph, apply_eagerly)

    def _apply_arrays(self, means: dict[int, Array], given: list[int]) -> None:
        tensors = {index: keras.ops.convert_to_tensor(mean) for index, mean in means.items()}
        self._apply_tensors(tensors, given)

    def _apply_tensors(self, means: dict[int, Any], given: list[int]) -> None:
        # A given variable that has no gradient is passed too, so Keras warns of it as usual.
        indices, variables = sorted({*given, *means}), self._optimizer._trainable_variables
        self._keras_apply([*map(means.get, indices)], [variables[index] for index in indices])

    def _mean_gradients(self, own: dict[int, Any]) -> dict[int, Array]:
        """Return the mean for each variable that has a gradient on any rank."""
        variables, indices = self._optimizer._trainable_variables, sorted(own)
        if not all_at_stage(self._comm, Stage.STEP, indices):
            has_gradient = np.zeros(len(variables), np.int8)
            has_gradient[indices] = 1
            indices = np.flatnonzero(self._comm.allreduce(has_gradient, "max")).tolist()
        arrays = [
            np.asarray(keras.ops.convert_to_numpy(own[index]), order="C")
            if index in own
            else np.zeros(variables[index].shape, dtype_named(variables[index].dtype))
            for index in indices
        ]
        return dict(zip(indices, average(self._comm, arrays), strict=True))


def average(comm: Communicator, arrays: list[Array]) -> list[Array]:
    """Return each array's mean over the ranks, in new arrays."""
    # Inside a host a call costs less than a copy into a bucket. Between hosts it costs more.
    if comm.local_size == comm.size:
        return [comm.allreduce(array, "avg", np.empty_like(array)) for array in arrays]
    means: dict[int, Array] = {}
    for dtype in dict.fromkeys(array.dtype for array in arrays):
        of_dtype = [index for index, array in enumerate(arrays) if array.dtype == dtype]
        for bucket in buckets([arrays[index].nbytes for index in of_dtype], _BUCKET_BYTES):
            members = [of_dtype[i] for i in bucket]
            flat = comm.allreduce(np.concatenate([arrays[i].reshape(-1) for i in members]), "avg")
            parts = np.split(flat, np.cumsum([arrays[i].size for i in members])[:-1])
            means.update(zip(members, parts, strict=True))
    return [means[index].reshape(array.shape) for index, array in enumerate(arrays)]
