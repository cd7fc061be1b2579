"""Backends by name. Each is imported only when it is asked for."""

import sys
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from allreduce_bench.backends.base import Backend
from allreduce_bench.errors import BadInput, choose
from allreduce_bench.frameworks.loading import first_line, horovod_missing
from allreduce_bench.world.base import World


class _Entry(NamedTuple):
    path: str
    needs_mpi: bool


# In the order they run, whatever order they are asked for in: loading TensorFlow changes the
# process under MPI, and TensorFlow's collectives must be set up before Horovod first uses it.
_BUILT_IN = {
    "mpi": _Entry("mpi:MpiBackend", True),
    "cpu": _Entry("cpu.backend:CpuBackend", True),
    "nccl": _Entry("nccl.backend:NcclBackend", False),
    "nccl+cpu": _Entry("nccl.hierarchy:NcclCpuBackend", True),
    "tensorflow": _Entry("tensorflow:TensorFlowBackend", True),
    "horovod": _Entry("horovod:HorovodBackend", False),
}
BACKEND_NAMES = tuple(_BUILT_IN)


def parse_backends(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    try:
        built_in = {choose("backend", name, _BUILT_IN) for name in names if ":" not in name}
    except BadInput as error:
        raise BadInput(f"{error}, or module:Class") from None
    own = dict.fromkeys(name for name in names if ":" in name)
    return [*(name for name in _BUILT_IN if name in built_in), *own]


def default_backends(world: World) -> list[str]:
    if world.comm is None:
        return ["horovod"]
    has_gpus = why_missing("nccl", world) is None
    has_horovod = why_missing("horovod", world) is None
    return ["mpi", "cpu", *["nccl"] * has_gpus, *["horovod"] * has_horovod]


def needs_threads(names: Iterable[str] | None) -> bool:
    """Horovod calls MPI from a thread of its own. None stands for the default backends."""
    return horovod_missing() is None if names is None else "horovod" in names


def why_missing(name: str, world: World) -> str | None:
    """Why the backend cannot run in this job. The same answer on every rank."""
    if world.comm is None and name in _BUILT_IN and _BUILT_IN[name].needs_mpi:
        return (
            "it needs MPI, and `horovodrun --gloo` starts no MPI world. Leave out --gloo, or use "
            "--backend horovod"
        )
    return world.first_problem(world.together(lambda: make_backend(name)).missing(world))


def make_backend(name: str) -> Backend:
    path = f"allreduce_bench.backends.{_BUILT_IN[name].path}" if name in _BUILT_IN else name
    found = import_named(path)
    if not (isinstance(found, type) and issubclass(found, Backend)):
        raise BadInput(f"{name} is not a backend. Make it a subclass of allreduce_bench.Backend")
    return found()


def import_named(path: str) -> object:
    """The object that `module:name` stands for. The working folder is searched too."""
    module, _, name = path.partition(":")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return getattr(import_module(module), name)
    except Exception as error:  # a user's module can fail in any way
        raise BadInput(
            f"cannot load {path}: {first_line(error)}. Give module:name, with the module in the "
            "working folder or on PYTHONPATH"
        ) from None
