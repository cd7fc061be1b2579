"""Strategies, backends and models by name, with what must be known before a framework loads."""

from typing import Literal, NamedTuple

from allreduce_bench.cases.hugging_face import is_hugging_face

FRAMEWORKS = ("keras", "torch")
BACKENDS = {
    "keras": ("horovod", "cpu", "mpi", "nccl", "nccl+cpu", "torch-gloo"),
    "torch": ("torch-gloo", "torch-nccl", "cpu"),
}


class StrategyInfo(NamedTuple):
    path: str  # module:class of its Keras implementation, under keras/strategies/
    frameworks: tuple[str, ...] = ("keras",)
    uses_backend: bool = False
    needs_mpi: bool = False
    has_servers: bool = False
    has_towers: bool = False
    needs_threads: bool = False  # it calls MPI from two threads at once
    is_asynchronous: bool = False  # a worker does not wait for the others


STRATEGIES = {
    "allreduce": StrategyInfo("allreduce:AllReduce", FRAMEWORKS, uses_backend=True),
    "independent": StrategyInfo("base:Independent", FRAMEWORKS, is_asynchronous=True),
    "fsdp": StrategyInfo("", ("torch",), uses_backend=True),
    "ps-sync": StrategyInfo("parameter_servers:SyncServers", needs_mpi=True, has_servers=True),
    "ps-async": StrategyInfo(
        "parameter_servers:AsyncServers", needs_mpi=True, has_servers=True, is_asynchronous=True
    ),
    "towers": StrategyInfo("tf_distribute:Towers", needs_mpi=True, has_towers=True),
    "towers-ps": StrategyInfo("tf_distribute:TowersWithServer", needs_mpi=True, has_towers=True),
    "multi-worker": StrategyInfo("tf_distribute:MultiWorker", needs_mpi=True),
    "sma": StrategyInfo("allreduce:ModelAveraging", uses_backend=True),
    "pair-averaging": StrategyInfo(
        "pair_averaging:PairAveraging", needs_mpi=True, needs_threads=True, is_asynchronous=True
    ),
}
# KungFu's optimizer names, each with its strategy and the backend that it implies.
KUNGFU_NAMES = {
    "sync-sgd": ("allreduce", None),
    "sync-sgd-nccl": ("allreduce", "nccl"),
    "sync-sgd-hierarchical-nccl": ("allreduce", "nccl+cpu"),
    "async-sgd": ("pair-averaging", None),
    "sma": ("sma", None),
}


class TransformerConfig(NamedTuple):
    layers: int
    width: int
    heads: int
    vocabulary: int
    positions: int
    default_length: int
    dropout: float
    # As in BERT: segment inputs, bidirectional attention, and LayerNorm after each sublayer.
    is_bidirectional: bool = False


DEFAULT_SEQUENCE_LENGTH = 128  # for other models than these
LANGUAGE_MODELS = {
    "TinyGPT": TransformerConfig(2, 64, 4, 512, 256, 32, 0.0),
    "GPT-2": TransformerConfig(12, 768, 12, 50257, 1024, 128, 0.1),
    "BERT-base": TransformerConfig(12, 768, 12, 30522, 512, 128, 0.1, is_bidirectional=True),
}
IMAGE_MODELS = ("ResNet50", "SmallCNN", "DeepMLP")  # those that both frameworks have
SMALL_IMAGE, SMALL_CLASSES = (32, 32, 3), 10
IMAGENET_SIZE, IMAGENET_CLASSES = 224, 1000

ModelKind = Literal["image", "language", "keras file", "function", "hugging face", "other"]
_CANONICAL_NAMES = {name.lower(): name for name in (*IMAGE_MODELS, *LANGUAGE_MODELS)}
_CANONICAL_NAMES["bert"] = "BERT-base"


def canonical_name(model: str) -> str:
    """Return a built-in model's name in its proper letter case, or any other name unchanged."""
    return _CANONICAL_NAMES.get(model.strip().lower(), model)


def model_kind(model: str) -> ModelKind:
    """Return what kind of model the value of --model names."""
    if canonical_name(model) in IMAGE_MODELS:
        return "image"
    if canonical_name(model) in LANGUAGE_MODELS:
        return "language"
    if model.lower().endswith((".keras", ".h5")):
        return "keras file"
    if ":" in model and ("/" not in model or ".py:" in model):
        return "function"
    return "hugging face" if is_hugging_face(model) else "other"
