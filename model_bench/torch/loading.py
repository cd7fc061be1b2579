"""Checking that PyTorch can be used, and loading it. Importing this module does not load it."""

from allreduce_bench.errors import BadInput
from allreduce_bench.frameworks.loading import load_torch, torch_missing
from allreduce_bench.frameworks.transformers import transformers_missing
from allreduce_bench.world import Launcher, World
from model_bench.catalog import model_kind
from model_bench.settings import Settings
from model_bench.trainer import Framework

NAME = "PyTorch"
# We time FSDP's collectives by replacing them with our own, which earlier releases do not allow.
_MIN_VERSION = "2.8"


def is_installed() -> bool:
    return not torch_missing()


def missing_dependency(settings: Settings) -> str | None:
    """Return a message about a package that this run needs and lacks, or None."""
    is_hugging_face = model_kind(settings.model) == "hugging face"
    return transformers_missing() if is_hugging_face else torch_missing()


def before_joining(settings: Settings, launcher: Launcher) -> None:
    """Prepare the framework before the ranks connect. PyTorch, unlike Keras, needs nothing."""


def load(settings: Settings, world: World) -> Framework:
    """Import PyTorch and return its Framework. If one rank cannot import it, all ranks fail."""
    world.run_or_fail_all(_load_torch)
    from model_bench.torch.framework import TorchFramework

    return TorchFramework(world)


def _load_torch() -> None:
    if (version := load_torch().__version__) < _MIN_VERSION:  # torch's string compares as a version
        raise BadInput(
            f"training needs PyTorch {_MIN_VERSION} or later, not {version}. "
            "Run: pip install --upgrade torch"
        )
