"""Strategies, backends and models by name, with what must be known before a framework loads."""

from typing import NamedTuple

FRAMEWORKS = ("keras", "torch")
BACKENDS = {
    "keras": ("horovod", "cpu", "mpi", "nccl", "nccl+cpu", "torch-gloo"),
    "torch": ("torch-gloo", "torch-nccl", "cpu"),
}


class Entry(NamedTuple):
    path: str  # its module and class for Keras
    frameworks: tuple[str, ...] = ("keras",)
    uses_backend: bool = False
    needs_mpi: bool = False
    has_servers: bool = False
    has_towers: bool = False
    needs_threads: bool = False  # it calls MPI from two threads at once
    is_asynchronous: bool = False  # a worker does not wait for the others


STRATEGIES = {
    "allreduce": Entry("allreduce:AllReduce", FRAMEWORKS, uses_backend=True),
    "independent": Entry("independent:Independent", FRAMEWORKS, is_asynchronous=True),
    "fsdp": Entry("", ("torch",), uses_backend=True),
    "ps-sync": Entry("ps_sync:SyncParameterServers", needs_mpi=True, has_servers=True),
    "ps-async": Entry(
        "ps_async:AsyncParameterServers", needs_mpi=True, has_servers=True, is_asynchronous=True
    ),
    "towers": Entry("towers:Towers", needs_mpi=True, has_towers=True),
    "towers-ps": Entry("towers_ps:TowersWithServer", needs_mpi=True, has_towers=True),
    "multi-worker": Entry("multi_worker:MultiWorker", needs_mpi=True),
    "sma": Entry("sma:ModelAveraging", uses_backend=True),
    "pair-averaging": Entry(
        "pair_averaging:PairAveraging", needs_mpi=True, needs_threads=True, is_asynchronous=True
    ),
}
# Each is a strategy, and for some a backend.
KUNGFU_NAMES = {
    "sync-sgd": ("allreduce", None),
    "sync-sgd-nccl": ("allreduce", "nccl"),
    "sync-sgd-hierarchical-nccl": ("allreduce", "nccl+cpu"),
    "async-sgd": ("pair-averaging", None),
    "sma": ("sma", None),
}


class Transformer(NamedTuple):
    layers: int
    width: int
    heads: int
    vocabulary: int
    positions: int
    usual_length: int
    dropout: float
    # Like BERT: it also takes segments, sees the whole sequence, and normalizes after each part.
    is_masked: bool = False


USUAL_SEQUENCE_LENGTH = 128
LANGUAGE_MODELS = {
    "TinyGPT": Transformer(2, 64, 4, 512, 256, 32, 0.0),
    "GPT-2": Transformer(12, 768, 12, 50257, 1024, USUAL_SEQUENCE_LENGTH, 0.1),
    "BERT-base": Transformer(12, 768, 12, 30522, 512, USUAL_SEQUENCE_LENGTH, 0.1, is_masked=True),
}
IMAGE_MODELS = ("ResNet50", "SmallCNN", "DeepMLP")  # those that both frameworks have
SMALL_IMAGE, SMALL_CLASSES = (32, 32, 3), 10
IMAGENET_SIZE, IMAGENET_CLASSES = 224, 1000
