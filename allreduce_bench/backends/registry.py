"""Backends by name. Each is imported only when it is asked for."""

import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from allreduce_bench.backends.base import Backend
from allreduce_bench.backends.nccl.gpu import count_gpus, cupy_missing
from allreduce_bench.errors import BadInput, choose, first_line
from allreduce_bench.frameworks.loading import horovod_has_nccl, horovod_missing, tensorflow_missing
from allreduce_bench.frameworks.torch import count_torch_gpus, torch_missing, torch_nccl_missing
from allreduce_bench.world import SharedRefusal, World


@dataclass(frozen=True)
class BackendRecord:
    """What is known of a backend before it is imported."""

    path: str  # module:Class
    needs_mpi: bool = False
    needs_threads: bool = False  # it calls MPI from a thread of its own
    slow_to_start: bool = True
    has_algorithms: bool = False  # it takes --algorithm and --buffers
    uses_shared_memory: bool = False  # inside a host, so that a call there costs very little
    count_gpus: Callable[[], int] | None = None  # those that it can use, if it needs one
    is_installed_anyway: bool = False  # so that having it is no sign that it should work here
    packages: tuple[str, ...] = ()  # whose versions can change its speed
    is_default: bool = False  # wherever it can run
    why_not_installed: Callable[[], str | None] = lambda: None


_CUPY = ("cupy-cuda12x", "cupy-cuda13x", "nvidia-nccl-cu12", "nvidia-nccl-cu13")
# In the order they run, whatever order they are asked for in: loading TensorFlow changes the
# process under MPI, and TensorFlow's collectives must be set up before Horovod first uses it.
BACKENDS = {
    "mpi": BackendRecord(
        "allreduce_bench.backends.mpi:MpiBackend",
        needs_mpi=True,
        slow_to_start=False,
        is_default=True,
    ),
    "cpu": BackendRecord(
        "allreduce_bench.backends.cpu:CpuBackend",
        slow_to_start=False,
        has_algorithms=True,
        uses_shared_memory=True,
        packages=("allreduce-bench",),
        is_default=True,
    ),
    "nccl": BackendRecord(
        "allreduce_bench.backends.nccl.backend:NcclBackend",
        count_gpus=count_gpus,
        packages=_CUPY,
        is_default=True,
        why_not_installed=cupy_missing,
    ),
    "nccl+cpu": BackendRecord(
        "allreduce_bench.backends.nccl.hierarchy:NcclCpuBackend",
        needs_mpi=True,
        count_gpus=count_gpus,
        packages=("allreduce-bench", *_CUPY),
        why_not_installed=cupy_missing,
    ),
    "torch-gloo": BackendRecord(
        "allreduce_bench.backends.torch.gloo:GlooBackend",
        packages=("torch",),
        why_not_installed=torch_missing,
    ),
    "torch-nccl": BackendRecord(
        "allreduce_bench.backends.torch.nccl:TorchNcclBackend",
        count_gpus=count_torch_gpus,
        is_installed_anyway=True,  # pip's usual torch is a CUDA build
        packages=("torch",),
        why_not_installed=torch_nccl_missing,
    ),
    "tensorflow": BackendRecord(
        "allreduce_bench.backends.tensorflow:TensorFlowBackend",
        needs_mpi=True,
        packages=("tensorflow",),
        why_not_installed=tensorflow_missing,
    ),
    "horovod": BackendRecord(
        "allreduce_bench.backends.horovod:HorovodBackend",
        needs_mpi=True,
        needs_threads=True,
        packages=("horovod", "tensorflow"),
        is_default=True,
        why_not_installed=horovod_missing,
    ),
}
TORCH = "torch"  # whichever of the two suits the device
_DEFAULTS = [name for name, record in BACKENDS.items() if record.is_default]


def record_of(name: str) -> BackendRecord:
    """A user's own backend is named by its path."""
    return BACKENDS.get(name) or BackendRecord(name)


def parse_backends(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    known = [*BACKENDS, TORCH]
    try:
        built_in = {choose("backend", name, known) for name in names if ":" not in name}
    except BadInput as error:
        raise BadInput(f"{error}, or module:Class") from None
    own = dict.fromkeys(name for name in names if ":" in name)
    return [*(name for name in known if name in built_in), *own]


def parse_backend_for_pairs(text: str) -> str:
    """One backend, that can be started again and again on other ranks."""
    name, *others = parse_backends(text)
    if others or name == "tensorflow":
        raise BadInput("give one backend, and not tensorflow, which cannot change its ranks")
    return name


def resolved(names: Sequence[str], world: World) -> list[str]:
    """With `torch` replaced by the backend that it stands for in this job. Collective."""
    if TORCH not in names:
        return list(names)
    chosen = "torch-nccl" if any(world.allgather(count_torch_gpus())) else "torch-gloo"
    return parse_backends(",".join(chosen if name == TORCH else name for name in names))


def default_backends(world: World) -> dict[str, str | None]:
    """What to measure when nothing is asked for, each with why it cannot run. Collective."""
    if world.launcher.own_backend == TORCH:
        return {name: why_missing(name, world) for name in ("torch-gloo", "torch-nccl")}
    if world.launcher.own_backend:
        return {world.launcher.own_backend: None}
    return {name: why_missing(name, world) for name in _DEFAULTS}


def default_training_backend(world: World, on_gpu: bool) -> str:
    """What sums gradients when nothing is asked for. Collective."""
    own = world.launcher.own_backend
    if own not in (None, TORCH):
        return str(own)
    if not on_gpu:
        return "torch-gloo" if own else "cpu"
    has_horovod = not why_ruled_out("horovod", world) and horovod_has_nccl()
    name = "horovod" if all(world.allgather(has_horovod)) else "nccl"
    require_backend(name, world)
    return name


def needs_threads(names: Iterable[str] | None) -> bool:
    """None stands for the default backends, of which only the installed ones count."""
    if names is None:
        names = [name for name in _DEFAULTS if not BACKENDS[name].why_not_installed()]
    return any(record_of(name).needs_threads for name in names)


def least_thread_level(names: Iterable[str]) -> str:
    return "multiple" if needs_threads(names) else "single"


def why_missing(name: str, world: World) -> str | None:
    """Why the backend cannot run in this job. The same answer on every rank."""
    own_problem = why_ruled_out(name, world) or record_of(name).why_not_installed()
    if problem := world.first_problem(own_problem):
        return problem
    backend = world.run_or_fail_all(lambda: make_backend(name))
    if problem := world.first_problem(backend.missing(world)):
        return problem
    # Now, since the metadata is saved with the first row, which may be another backend's.
    if facts := backend.library_facts(world):
        world.libraries[name] = {key: world.distinct_values(value) for key, value in facts.items()}
    return None


def why_ruled_out(name: str, world: World) -> str | None:
    """How the user's own choice of launcher or thread level keeps the backend out."""
    record = record_of(name)
    own = world.launcher.own_backend
    if record.needs_mpi and name != own and (problem := world.why_no_mpi("it")):
        return f"{problem}, or use --backend {own}"
    lacks_threads = record.needs_threads and world.thread_level not in (None, "multiple")
    if lacks_threads and not record.why_not_installed():
        return "it calls MPI from a thread of its own. Use --thread-level multiple"
    return None


def require_backend(name: str, world: World) -> None:
    if problem := why_missing(name, world):
        raise SharedRefusal(f"the {name} backend cannot run: {problem}")


def make_backend(name: str) -> Backend:
    found = import_named(record_of(name).path)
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
