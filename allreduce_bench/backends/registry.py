"""The backends by name, and whether each can run. Each is imported only when it is asked for."""

import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from allreduce_bench.backends.base import Backend
from allreduce_bench.devices.arrays import gpu_arrays_missing
from allreduce_bench.devices.driver import count_gpus
from allreduce_bench.errors import BadInput, choose, first_line
from allreduce_bench.frameworks.loading import (
    count_torch_gpus,
    horovod_has_nccl,
    horovod_missing,
    load_torch,
    tensorflow_missing,
    torch_missing,
    torch_nccl_missing,
)
from allreduce_bench.world import SharedRefusal, World


@dataclass(frozen=True)
class BackendRecord:
    """The facts about a backend that are known without importing it."""

    path: str  # module:Class
    needs_mpi: bool = False
    needs_threads: bool = False  # it calls MPI from a thread of its own
    slow_to_start: bool = True
    has_algorithms: bool = False  # it takes --algorithm and --buffers
    uses_shared_memory: bool = False  # so a call inside a host costs very little
    count_gpus: Callable[[], int] | None = None  # None if it needs no GPU
    # Whether having it installed means that it should work here, even where no GPU shows.
    is_expected_to_work: Callable[[], bool] = lambda: True
    packages: tuple[str, ...] = ()  # those whose versions can change its speed
    is_default: bool = False  # it is measured without --backend wherever it can run
    why_not_installed: Callable[[], str | None] = lambda: None
    load_framework: Callable[[], object] = lambda: None  # must precede the import; raises BadInput


_HERE = "allreduce_bench.backends"
_on_nccl = partial(
    BackendRecord,
    count_gpus=count_gpus,
    why_not_installed=gpu_arrays_missing,
    is_expected_to_work=lambda: bool(find_spec("cupy")),  # PyTorch has other uses
)
_on_torch = partial(BackendRecord, packages=("torch",), load_framework=load_torch)
# Backends run in this order, whatever order they are asked for in. Loading TensorFlow changes the
# process under MPI, and TensorFlow's collectives must be set up before Horovod first uses it.
BACKENDS = {
    "mpi": BackendRecord(
        f"{_HERE}.mpi:MpiBackend", needs_mpi=True, slow_to_start=False, is_default=True
    ),
    "cpu": BackendRecord(
        f"{_HERE}.cpu:CpuBackend",
        slow_to_start=False,
        has_algorithms=True,
        uses_shared_memory=True,
        packages=("allreduce-bench",),
        is_default=True,
    ),
    "nccl": _on_nccl(f"{_HERE}.nccl.backend:NcclBackend", is_default=True),
    "nccl+cpu": _on_nccl(
        f"{_HERE}.nccl.hierarchy:NcclCpuBackend", needs_mpi=True, packages=("allreduce-bench",)
    ),
    "torch-gloo": _on_torch(f"{_HERE}.torch.gloo:GlooBackend", why_not_installed=torch_missing),
    "torch-nccl": _on_torch(
        f"{_HERE}.torch.nccl:TorchNcclBackend",
        count_gpus=count_torch_gpus,
        is_expected_to_work=lambda: False,  # pip's usual torch is a CUDA build
        why_not_installed=torch_nccl_missing,
    ),
    "tensorflow": BackendRecord(
        f"{_HERE}.tensorflow:TensorFlowBackend",
        needs_mpi=True,
        packages=("tensorflow",),
        why_not_installed=tensorflow_missing,
    ),
    "horovod": BackendRecord(
        f"{_HERE}.horovod:HorovodBackend",
        needs_mpi=True,
        needs_threads=True,
        packages=("horovod", "tensorflow"),
        is_default=True,
        why_not_installed=horovod_missing,
    ),
}
TORCH = "torch"  # an alias for torch-nccl if there is a GPU, and else for torch-gloo
_DEFAULTS = [name for name, record in BACKENDS.items() if record.is_default]


def backend_record(name: str) -> BackendRecord:
    """Return a built-in backend's record, or a default one for a user's `module:Class`."""
    return BACKENDS.get(name) or BackendRecord(name)


def parse_backends(text: str) -> list[str]:
    """Parse the value of --backend into names, in the order in which they run."""
    names = [name.strip() for name in text.split(",")]
    known = [*BACKENDS, TORCH]
    try:
        built_in = {choose("backend", name, known) for name in names if ":" not in name}
    except BadInput as error:
        raise BadInput(f"{error}, or module:Class") from None
    custom = dict.fromkeys(name for name in names if ":" in name)
    return [*(name for name in known if name in built_in), *custom]


def parse_backend_for_pairs(text: str) -> str:
    """Parse the name of one backend that can be restarted on one pair of ranks after another."""
    name, *others = parse_backends(text)
    if others or name == "tensorflow":
        raise BadInput("give one backend other than tensorflow, which cannot change its ranks")
    return name


def resolve_torch_alias(names: Sequence[str], world: World) -> list[str]:
    """Return `names` with `torch` replaced by the backend that suits this job. Collective."""
    if TORCH not in names:
        return list(names)
    chosen = "torch-nccl" if any(world.allgather(count_torch_gpus())) else "torch-gloo"
    return parse_backends(",".join(chosen if name == TORCH else name for name in names))


def default_backends(world: World) -> dict[str, str | None]:
    """Map each default backend to why it cannot run, or to None if it can. Collective."""
    if world.launcher.own_backend == TORCH:
        return {name: why_unavailable(name, world) for name in ("torch-gloo", "torch-nccl")}
    if world.launcher.own_backend:
        return {world.launcher.own_backend: None}
    return {name: why_unavailable(name, world) for name in _DEFAULTS}


def default_training_backend(world: World, on_gpu: bool) -> str:
    """Return the backend that sums gradients when none is asked for. Collective."""
    own = world.launcher.own_backend
    if own not in (None, TORCH):
        return str(own)
    if not on_gpu:
        return "torch-gloo" if own else "cpu"
    has_horovod = not why_ruled_out("horovod", world) and horovod_has_nccl()
    name = "horovod" if all(world.allgather(has_horovod)) else "nccl"
    require_backend(name, world)
    return name


def may_use_gpus(names: Iterable[str] | None) -> bool:
    """Return whether any of these backends runs on GPUs. None means the default backends."""
    return names is None or any(name == TORCH or backend_record(name).count_gpus for name in names)


def load_torch_first(names: Iterable[str]) -> None:
    """Load PyTorch now if a backend needs it. Later, it would get the nccl backend's library.

    The dynamic linker would give it the site's NCCL in place of its own, and that may be too old.
    """
    if any(name.startswith(TORCH) for name in names) and count_gpus():
        torch_nccl_missing()


def needs_threads(names: Iterable[str] | None) -> bool:
    """Return whether any needs MPI_THREAD_MULTIPLE. None means the installed default backends."""
    if names is None:
        names = [name for name in _DEFAULTS if not BACKENDS[name].why_not_installed()]
    return any(backend_record(name).needs_threads for name in names)


def min_thread_level(names: Iterable[str]) -> str:
    """Return the lowest MPI thread level at which all these backends work."""
    return "multiple" if needs_threads(names) else "single"


def why_unavailable(name: str, world: World) -> str | None:
    """Return why the backend cannot run in this job, or None. Collective, and all ranks agree."""
    own_problem = why_ruled_out(name, world) or backend_record(name).why_not_installed()
    try:
        if not own_problem:
            backend_record(name).load_framework()
    except BadInput as error:
        own_problem = str(error)
    if problem := world.first_problem(own_problem):
        return problem
    backend = world.run_or_fail_all(lambda: make_backend(name))
    if problem := world.first_problem(backend.missing(world)):
        return problem
    # Record these here, as the metadata is saved with the first row, maybe another backend's.
    if facts := backend.library_facts(world):
        world.libraries[name] = {key: world.distinct_values(value) for key, value in facts.items()}
    return None


def why_ruled_out(name: str, world: World) -> str | None:
    """Return why the user's choice of launcher or thread level excludes the backend, or None."""
    record = backend_record(name)
    own = world.launcher.own_backend
    if record.needs_mpi and name != own and (problem := world.why_no_mpi("it")):
        return f"{problem}, or use --backend {own}"
    lacks_threads = record.needs_threads and world.thread_level not in (None, "multiple")
    if lacks_threads and not record.why_not_installed():
        return "it calls MPI from a thread of its own. Use --thread-level multiple"
    return None


def require_backend(name: str, world: World) -> None:
    """Raise SharedRefusal if the backend cannot run in this job. Collective."""
    if problem := why_unavailable(name, world):
        raise SharedRefusal(f"the {name} backend cannot run: {problem}")


def make_backend(name: str) -> Backend:
    backend_record(name).load_framework()
    found = import_object(backend_record(name).path)
    if not (isinstance(found, type) and issubclass(found, Backend)):
        raise BadInput(f"{name} is not a backend. Make it a subclass of allreduce_bench.Backend")
    return found()


def import_object(path: str) -> object:
    """Import and return the object at `module:name`, searching the working folder too."""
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
