"""The settings of a training run, with one field for each flag."""

from dataclasses import dataclass
from pathlib import Path

from model_bench.catalog import STRATEGIES


@dataclass(frozen=True)
class Settings:
    framework: str = "keras"
    model: str = "ResNet50"
    image_size: int | None = None
    sequence_length: int | None = None
    precision: str = "fp32"
    batch_size: int = 32
    num_warmup_batches: int = 10
    num_batches_per_iter: int = 10
    num_iters: int = 10
    optimizer: str = "sgd"
    learning_rate: float | None = None
    seed: int | None = None
    no_cuda: bool = False
    xla: bool = False
    eager: bool = False
    backend: str | None = None
    fp16_allreduce: bool = False
    fusion_size: int | None = None
    fuse: bool = False
    overlap: str = "auto"
    explain: bool = False
    strategies: tuple[str, ...] = ("allreduce",)
    num_ps: int = 1
    no_split_var: bool = False
    num_towers: int = 2
    resize_schedule: tuple[tuple[int, int], ...] = ()  # iterations and workers
    resize_from: str | None = None
    data_dir: Path | None = None
    num_passes: int | None = None
    checkpoint_dir: Path | None = None
    start_from: Path | None = None
    profile: Path | None = None
    cprofile: bool = False

    @property
    def execution(self) -> str:
        """How steps run: `eager`, `graph` or `xla`."""
        if self.eager or self.framework == "torch":
            return "eager"
        return "xla" if self.xla else "graph"

    @property
    def data_name(self) -> str:
        return self.data_dir.resolve().name if self.data_dir else "synthetic"

    @property
    def is_elastic(self) -> bool:
        return bool(self.resize_schedule or self.resize_from)

    @property
    def min_thread_level(self) -> str:
        """The MPI thread level needed. Overlapping calls MPI from one thread at a time."""
        is_concurrent = any(STRATEGIES[name].needs_threads for name in self.strategies)
        return "multiple" if is_concurrent or self.backend == "horovod" else "serialized"

    def overlaps(self, across_hosts: bool) -> bool:
        """Return whether gradients are sent during the backward pass."""
        if self.overlap != "auto":
            return self.overlap == "on"
        # Only a graph yields its gradients one by one, and inside a host sending takes a core.
        return across_hosts and self.execution == "graph" and not self.fuse

    @property
    def towers(self) -> int:
        """The number of devices that one process trains on, or 0 if no strategy has towers."""
        has_towers = any(STRATEGIES[name].has_towers for name in self.strategies)
        return self.num_towers if has_towers else 0

    @property
    def effective_learning_rate(self) -> float:
        return self.learning_rate or (0.001 if self.optimizer == "adam" else 0.01)
