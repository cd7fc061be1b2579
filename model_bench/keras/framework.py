"""TensorFlow and Keras. Importing this loads them, so the command line does it last."""

from importlib import import_module
from typing import Any, TypeAlias

import numpy as np

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.frameworks.loading import load_tensorflow, quietly

tf: Any = load_tensorflow()
with quietly():
    keras: Any = import_module("keras")

Tensor: TypeAlias = Any


def flat_view(tensor: Tensor) -> Array:
    """A read-only flat array on the tensor's own memory; a copy only if it is on a GPU."""
    values = tensor.numpy() if "GPU" in tensor.device else np.asarray(memoryview(tensor))
    flat: Array = values.reshape(-1)
    return flat


def tensor_on(array: Array) -> Tensor:
    """A tensor that shares the array's memory, and so shows whatever is written there later."""
    return tf.experimental.dlpack.from_dlpack(array.__dlpack__())
