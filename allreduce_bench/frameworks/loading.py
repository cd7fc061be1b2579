"""Importing PyTorch, TensorFlow and Horovod, which only a run that needs them does.

Each `*_missing` function returns a message with the remedy, or None if nothing is missing. Each
`load_*` function imports its framework, or raises BadInput.
"""

import ctypes
import gc
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from allreduce_bench.errors import BadInput, first_line
from allreduce_bench.frameworks.mpi_library import load_mpi

_INSTALL_TORCH, _INSTALL_TF = "Run: pip install torch", "Run: pip install tensorflow"
INSTALL_HOROVOD = "Run: python -m allreduce_bench install-horovod"
# Setting TensorFlow's own variable is how a user asks to see its messages.
_QUIET = "TF_CPP_MIN_LOG_LEVEL" not in os.environ


def import_framework(module: str, title: str, remedy: str = "Reinstall it") -> ModuleType:
    """Import a large package with the garbage collector off, and turn any error into BadInput."""
    was_enabled = gc.isenabled()
    gc.disable()  # scanning its millions of lasting objects slows start-up, steps and exit
    try:
        return import_module(module)
    except MemoryError:
        raise  # Reinstalling would not help.
    except Exception as error:  # a build for other libraries fails in many ways
        raise BadInput(f"{title} does not load: {first_line(error)}. {remedy}") from None
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()


def torch_missing() -> str | None:
    return None if find_spec("torch") else f"PyTorch is not installed. {_INSTALL_TORCH}"


@cache
def load_torch() -> ModuleType:
    if problem := torch_missing():
        raise BadInput(problem)
    dist = import_framework("torch.distributed", "PyTorch")
    if not (dist.is_available() and dist.is_gloo_available()):
        raise BadInput(f"this PyTorch was built without torch.distributed. {_INSTALL_TORCH}")
    return sys.modules["torch"]


def torch_libraries() -> ctypes.CDLL:
    """Return a handle that finds symbols in every library that PyTorch is linked with."""
    return ctypes.CDLL(load_torch()._C.__file__)


def torch_nccl_missing() -> str | None:
    try:
        load_torch()
    except BadInput as error:
        return str(error)
    import torch.distributed as dist

    message = "this PyTorch was built without NCCL. Install a build for CUDA or ROCm"
    return None if dist.is_nccl_available() else message


def count_torch_gpus() -> int:
    """Return how many GPUs PyTorch can use with NCCL on this rank."""
    if torch_nccl_missing():
        return 0
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def is_out_of_memory(error: BaseException) -> bool:
    import torch

    # On the CPU, torch reports it as a plain RuntimeError.
    phrases = ("can't allocate memory", "bad_alloc", "could not create a primitive")
    is_on_cpu = isinstance(error, RuntimeError) and any(text in str(error) for text in phrases)
    return is_on_cpu or isinstance(error, MemoryError | torch.OutOfMemoryError)


def tensorflow_missing() -> str | None:
    return None if find_spec("tensorflow") else f"TensorFlow is not installed. {_INSTALL_TF}"


def horovod_missing() -> str | None:
    message = f"Horovod is not installed. {INSTALL_HOROVOD}"
    return tensorflow_missing() if find_spec("horovod") else message


@cache
def load_tensorflow() -> Any:
    if problem := tensorflow_missing():
        raise BadInput(problem)
    with suppress(BadInput):
        load_mpi()
    os.environ.setdefault("KERAS_BACKEND", "tensorflow")
    if _QUIET:
        os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    with silenced_stderr():
        tf = import_framework("tensorflow", "TensorFlow")
        tf.config.list_physical_devices()
    if _QUIET:
        tf.get_logger().setLevel(logging.ERROR)
        logging.getLogger("absl").setLevel(logging.ERROR)
    return tf


@cache
def load_horovod() -> Any:
    if problem := horovod_missing():
        raise BadInput(problem)
    load_tensorflow()
    with silenced_stderr():
        hvd = import_framework("horovod.tensorflow", "Horovod", INSTALL_HOROVOD)
    if not hasattr(hvd, "init"):
        raise BadInput(f"Horovod was built without TensorFlow. {INSTALL_HOROVOD}")
    return hvd


def horovod_has_nccl() -> bool:
    try:
        return bool(load_horovod().nccl_built())
    except BadInput:
        return False


def count_tensorflow_gpus() -> int:
    """Return how many GPUs TensorFlow found, including those that `pin_gpu` has hidden."""
    return len(load_tensorflow().config.list_physical_devices("GPU"))


def pin_gpu(index: int) -> bool:
    """Hide all but one GPU from TensorFlow, before it first runs. Return whether there is one."""
    tf = load_tensorflow()
    gpus = tf.config.get_visible_devices("GPU")
    if gpus:
        with suppress(RuntimeError):  # already running, on the GPU pinned before
            own = gpus[index % len(gpus)]
            tf.config.set_visible_devices(own, "GPU")
            tf.config.experimental.set_memory_growth(own, True)
    return bool(gpus)


def wait_for_local_devices(kind: str = "GPU") -> None:
    # TensorFlow's own `sync_devices` also visits other workers' devices, and fails there.
    tf = load_tensorflow()
    for index in range(len(tf.config.get_visible_devices(kind))):
        with tf.device(f"{kind}:{index}"):
            tf.raw_ops.SyncDevice()


@contextmanager
def silenced_stderr() -> Iterator[None]:
    """Drop what libraries write to stderr before their logging can be configured."""
    if not _QUIET:
        yield
        return
    sys.stderr.flush()
    saved = os.dup(2)
    try:
        with Path(os.devnull).open("w") as null, warnings.catch_warnings():
            os.dup2(null.fileno(), 2)
            warnings.simplefilter("ignore")
            yield
    finally:
        sys.stderr.flush()
        os.dup2(saved, 2)
        os.close(saved)
