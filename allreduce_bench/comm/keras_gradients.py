"""Applying the mean of all ranks' gradients with a Keras optimizer."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from allreduce_bench.cases.dtypes import Array, dtype_named
from allreduce_bench.cases.fusion import buckets
from allreduce_bench.comm.communicator import Communicator
from allreduce_bench.comm.keras_stages import Stage, meet
from allreduce_bench.errors import BadInput

Tensor = Any
_BUCKET_BYTES = 16 << 20


class MeanGradients:
    """Takes the place of an optimizer's `apply`.

    Gradients are matched by their variable's place in the optimizer. A rank that has none for a
    variable counts as zero, and a variable for which no rank has one is left alone.
    """

    def __init__(self, optimizer: Any, comm: Communicator) -> None:
        self._comm = comm
        self._optimizer, self._own_apply = optimizer, optimizer.apply

    def apply(self, grads: Sequence[Tensor], trainable_variables: Any = None) -> None:
        optimizer, grads = self._optimizer, list(grads)
        known = optimizer._trainable_variables if optimizer.built else []
        variables = list(known if trainable_variables is None else trainable_variables)
        if self._comm.size == 1 or len(grads) != len(variables) or not (known or variables):
            self._own_apply(grads, trainable_variables)  # which also reports bad arguments
            return
        if not optimizer.built:
            with keras.name_scope(optimizer.name, caller=optimizer):
                optimizer.build(variables)
            optimizer.built = True
        optimizer._check_variables_are_known(variables)
        own: dict[int, Tensor] = {}
        for gradient, variable in zip(grads, variables, strict=True):
            if gradient is not None:
                place = optimizer._get_variable_index(variable)
                own[place] = own[place] + _dense(gradient) if place in own else _dense(gradient)
        given = [optimizer._get_variable_index(variable) for variable in variables]
        if _is_tracing():
            self._apply_in_a_graph(own, given)
        else:
            self._apply_arrays(self._means(own), given)

    def _apply_in_a_graph(self, own: dict[int, Tensor], given: list[int]) -> None:
        """A graph cannot hold gradients that only other ranks have, so such a step is eager."""
        import tensorflow as tf
        from tensorflow.python.ops.control_flow_util import GraphOrParentsInXlaContext

        if GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph()):
            raise BadInput("XLA cannot compile the exchange of gradients. Pass jit_compile=False")
        for_eager_step: list[dict[int, Array]] = []

        def exchange(*gradients: Array) -> list[Array]:
            means = self._means(dict(zip(own, gradients, strict=True)))
            fits_graph = bool(own) and len(means) == len(own)
            if not fits_graph:
                for_eager_step.append(means)
            return [np.array(fits_graph), *(means[place] for place in own)]

        dtypes = [tf.bool, *(gradient.dtype for gradient in own.values())]
        fits_graph, *means = tf.nest.flatten(tf.numpy_function(exchange, [*own.values()], dtypes))
        shaped = {
            place: tf.ensure_shape(mean, own[place].shape)
            for place, mean in zip(own, means, strict=True)
        }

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
        tensors = {place: keras.ops.convert_to_tensor(mean) for place, mean in means.items()}
        self._apply_tensors(tensors, given)

    def _apply_tensors(self, means: dict[int, Tensor], given: list[int]) -> None:
        """Keras sees a given variable that has no gradient too, and warns of it as usual."""
        places, variables = sorted({*given, *means}), self._optimizer._trainable_variables
        self._own_apply([*map(means.get, places)], [variables[place] for place in places])

    def _means(self, own: dict[int, Tensor]) -> dict[int, Array]:
        """Return the mean for each variable that has a gradient on any rank."""
        variables, places = self._optimizer._trainable_variables, sorted(own)
        if not meet(self._comm, Stage.STEP, places):
            has_gradient = np.zeros(len(variables), np.int8)
            has_gradient[places] = 1
            places = np.flatnonzero(self._comm.allreduce(has_gradient, "max")).tolist()
        arrays = [
            np.asarray(keras.ops.convert_to_numpy(own[place]), order="C")
            if place in own
            else np.zeros(variables[place].shape, dtype_named(variables[place].dtype))
            for place in places
        ]
        return dict(zip(places, average(self._comm, arrays), strict=True))


def _dense(gradient: Tensor) -> Tensor:
    """On TensorFlow an embedding's gradient is sparse."""
    if keras.backend.backend() != "tensorflow":
        return gradient
    import tensorflow as tf

    return tf.convert_to_tensor(gradient)


def _is_tracing() -> bool:
    if keras.backend.backend() != "tensorflow":
        return False
    import tensorflow as tf

    return not tf.executing_eagerly()


def average(comm: Communicator, arrays: list[Array]) -> list[Array]:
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
