"""Importing TensorFlow and Horovod safely and quietly."""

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
from typing import Any

from allreduce_bench.errors import BadInput, first_line
from allreduce_bench.frameworks.mpi_library import load_mpi

INSTALL_HOROVOD = "Run: python -m allreduce_bench install-horovod"
# Setting TensorFlow's own variable is how a user asks to see its messages.
_QUIET = "TF_CPP_MIN_LOG_LEVEL" not in os.environ


def tensorflow_missing() -> str | None:
    if find_spec("tensorflow") is None:
        return "TensorFlow is not installed. Run: pip install tensorflow"
    return None


def horovod_missing() -> str | None:
    if find_spec("horovod") is None:
        return f"Horovod is not installed. {INSTALL_HOROVOD}"
    return tensorflow_missing()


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
    with quietly(), uncollected():
        try:
            tf = import_module("tensorflow")
        except ImportError as error:
            raise BadInput(f"TensorFlow does not load: {first_line(error)}. Reinstall it") from None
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
    with quietly():
        try:
            hvd = import_module("horovod.tensorflow")
        except Exception as error:  # a build for another TensorFlow fails in many ways
            raise BadInput(
                f"Horovod does not load: {first_line(error)}. {INSTALL_HOROVOD}"
            ) from None
    if not hasattr(hvd, "init"):
        raise BadInput(f"Horovod was built without TensorFlow. {INSTALL_HOROVOD}")
    return hvd


def horovod_has_nccl() -> bool:
    try:
        return bool(load_horovod().nccl_built())
    except BadInput:
        return False


def count_tensorflow_gpus() -> int:
    """Those that it could use, before one was pinned."""
    return len(load_tensorflow().config.list_physical_devices("GPU"))


def pin_gpu(index: int) -> bool:
    """Leave TensorFlow only this rank's GPU, before it first runs. Says whether there is one."""
    tf = load_tensorflow()
    gpus = tf.config.get_visible_devices("GPU")
    if gpus:
        with suppress(RuntimeError):  # already running, on the GPU pinned before
            own = gpus[index % len(gpus)]
            tf.config.set_visible_devices(own, "GPU")
            tf.config.experimental.set_memory_growth(own, True)
    return bool(gpus)


def wait_for_local_devices(kind: str = "GPU") -> None:
    """TensorFlow's own `sync_devices` also visits other workers' devices, and fails there."""
    tf = load_tensorflow()
    for index in range(len(tf.config.get_visible_devices(kind))):
        with tf.device(f"{kind}:{index}"):
            tf.raw_ops.SyncDevice()


@contextmanager
def uncollected() -> Iterator[None]:
    """An import makes millions of lasting objects. Scanning them slows start-up, steps and exit."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()


@contextmanager
def quietly() -> Iterator[None]:
    """Drop what libraries write to stderr before their logging can be configured."""
    if not _QUIET:
        yield
        return
    sys.stderr.flush()
    saved, null = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    os.dup2(null, 2)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        sys.stderr.flush()
        os.dup2(saved, 2)
        os.close(saved)
        os.close(null)
