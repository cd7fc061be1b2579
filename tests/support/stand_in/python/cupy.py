"""A stand-in for the little of CuPy that we use, over the stand-in driver's memory.

Its arrays do not mix with numpy's, and a write happens only once something waits for it.
"""

import ctypes
import operator
from types import SimpleNamespace

import numpy as np

_driver = ctypes.CDLL("libcuda.so.1")
_driver.stand_in_storage.restype = ctypes.c_void_p
_pending = []
traffic = SimpleNamespace(bytes=0)  # between the host and the GPU


def _synchronize():
    while _pending:
        _pending.pop(0)()


def _operand(value):
    assert isinstance(value, ndarray | int), f"{type(value)} is not on the GPU"
    return value._values if isinstance(value, ndarray) else value


def _computed(function):
    def method(*operands):
        _synchronize()
        return ndarray(function(*map(_operand, operands)))

    return method


class ndarray:
    __array_ufunc__ = None
    __ne__, __lt__, __gt__, __sub__, __or__, any = map(
        _computed, (operator.ne, operator.lt, operator.gt, operator.sub, operator.or_, np.any)
    )

    def __init__(self, values):
        self._values, self.shape = values, values.shape

    def __len__(self):
        return len(self._values)

    def __getitem__(self, part):
        return ndarray(self._values[part])

    def __setitem__(self, part, value):
        operand = _operand(value)
        _pending.append(lambda: self._values.__setitem__(part, operand))

    def __imul__(self, factor):
        self._values[:1] *= factor
        return self

    def __matmul__(self, other):
        return ndarray(self._values[:, :8] @ other._values[:8, :8])

    def __bool__(self):
        return bool(self.get())

    def reshape(self, *shape):
        return ndarray(self._values.reshape(*shape))

    def get(self):
        _synchronize()
        traffic.bytes += self._values.nbytes
        return self._values.copy()


def ones(shape, dtype):
    return ndarray(np.zeros(shape, dtype))  # Nothing reads them, and zeros take no memory.


def asarray(source):
    if isinstance(source, np.ndarray):
        traffic.bytes += source.nbytes
        return ndarray(source.copy())
    interface = source.__cuda_array_interface__
    dtype, (count,) = np.dtype(interface["typestr"]), interface["shape"]
    size = ctypes.c_size_t(count * dtype.itemsize)
    storage = _driver.stand_in_storage(ctypes.c_void_p(interface["data"][0]), size)
    assert storage, "not in the GPU's memory"
    return ndarray(np.frombuffer((ctypes.c_char * size.value).from_address(storage), dtype))


cuda = SimpleNamespace(
    Device=lambda index: SimpleNamespace(use=lambda: _driver.hipSetDevice(index)),
    get_current_stream=lambda: SimpleNamespace(synchronize=_synchronize),
)
