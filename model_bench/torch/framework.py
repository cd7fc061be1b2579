"""The Framework for PyTorch."""

import torch

from allreduce_bench.backends.registry import require_backend
from allreduce_bench.frameworks.loading import is_out_of_memory
from allreduce_bench.results.findings import Finding
from allreduce_bench.units import counted
from allreduce_bench.world import SharedRefusal, World
from model_bench.datasets import Dataset
from model_bench.resources import cap_memory
from model_bench.settings import Settings
from model_bench.torch.ddp import Ddp
from model_bench.torch.devices import choose_device, count_gpus, set_threads
from model_bench.torch.dry_run import DryRun, dry_run_step
from model_bench.torch.fsdp import Fsdp
from model_bench.torch.models import ModelMaker
from model_bench.torch.tasks import Task
from model_bench.torch.trainer import Context, TorchTrainer
from model_bench.trainer import Framework, MemoryShortfall, Trainer

_TRAINERS = {"allreduce": Ddp, "fsdp": Fsdp, "independent": TorchTrainer}
# Host memory holds the weights, their gradients, and a known sum's inputs and outputs at once.
_WEIGHT_COPIES = 5


class TorchFramework(Framework):
    packages: tuple[str, ...] = ("torch",)
    gpu_remedy = "Check nvidia-smi and CUDA_VISIBLE_DEVICES, install a PyTorch built for CUDA"

    def __init__(self, world: World) -> None:
        self._world, self._device = world, choose_device(world)
        self.device, self.gpus = self._device.name, count_gpus()
        self.threads, cores = set_threads(world)
        if self.device == "CPU":
            cap_memory(world)
            if self.threads < cores:
                threads = counted(self.threads, "thread")
                message = f"OMP_NUM_THREADS limits a rank to {threads} on its {cores} cores"
                if world.launcher.transport == "torch":
                    message += " (torchrun's default is 1)"
                remedy = f"To use them all, set OMP_NUM_THREADS={cores}"
                self.caveats = [Finding("setup", "warn", message, remedy=remedy, subject="threads")]

    def is_out_of_memory(self, error: Exception) -> bool:
        return is_out_of_memory(error)

    def default_backend(self, world: World) -> str:
        """Return the backend that a plain PyTorch job would use."""
        if self.device == "CPU":
            return "torch-gloo"
        require_backend("torch-nccl", world)
        return "torch-nccl"

    def advised_cpu_backend(self, world: World) -> str:
        return "cpu"

    def select_model(self, settings: Settings, data: Dataset | None) -> str:
        self._settings, self._data = settings, data
        self._maker = ModelMaker(settings, data, self._world)
        if self._maker.config_digest:
            self.packages += ("transformers",)
            self.parameters = {"config": self._maker.config_digest}
        weight_bytes = self._world.run_or_fail_all(self._maker.weight_bytes)
        if shortfall := self._world.memory_shortfall(_WEIGHT_COPIES * weight_bytes):
            raise SharedRefusal(
                f"{self._maker.name} {shortfall}, at any batch size: each rank builds and checks "
                "the whole model. Use a smaller model, such as one with fewer layers, or fewer "
                "ranks on a host"
            )
        return self._maker.name

    def make_trainer(self, strategy: str) -> Trainer:
        context = Context(self._settings, self._world, self._device, self._data, self._build_task)
        return _TRAINERS[strategy](context)

    def _build_task(self) -> tuple[Task, DryRun]:
        """Build a new model, try a step on it, and check that a full step fits in memory."""
        settings, world, name = self._settings, self._world, self._maker.name
        # Different on every rank, so that a missing broadcast cannot go unnoticed.
        torch.manual_seed((settings.seed or 0) + world.rank)
        task = world.run_or_fail_all(self._maker)
        if len(set(world.allgather(repr([p.shape for p in task.model.parameters()])))) > 1:
            raise SharedRefusal(f"{name} has different shapes on different ranks. Make them equal")
        samples = settings.batch_size
        if self._data:
            samples = min(samples, self._data.train.size)
        on_cpu = self.device == "CPU"
        dry_run = world.run_or_fail_all(
            lambda: dry_run_step(name, task, samples, on_cpu and settings.precision == "bf16")
        )
        if on_cpu and (shortfall := world.memory_shortfall(dry_run.activation_bytes)):
            raise MemoryShortfall(shortfall)
        return task, dry_run
