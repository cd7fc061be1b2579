"""The entry point of this package. Importing it does not load PyTorch."""

from allreduce_bench.errors import BadInput
from allreduce_bench.frameworks.loading import load_torch, torch_missing
from allreduce_bench.frameworks.transformers import transformers_missing
from allreduce_bench.world import Launcher, World
from model_bench.catalog import model_kind
from model_bench.settings import Settings
from model_bench.trainer import Framework

NAME = "PyTorch"
_MIN_VERSION = "2.8"  # the first in which the collectives of FSDP can be replaced, to time them


def is_installed() -> bool:
    return not torch_missing()


def missing_dependency(settings: Settings) -> str | None:
    """Return a message about a package that this run needs and lacks, or None."""
    is_hugging_face = model_kind(settings.model) == "hugging face"
    return transformers_missing() if is_hugging_face else torch_missing()


def before_joining(settings: Settings, launcher: Launcher) -> None:
    """Do nothing, as torch's threads and devices can still be set after joining."""


def load(settings: Settings, world: World) -> Framework:
    world.run_or_fail_all(_load_torch)
    from model_bench.torch.framework import TorchFramework

    return TorchFramework(world)


def _load_torch() -> None:
    if (version := load_torch().__version__) < _MIN_VERSION:  # torch's string compares as a version
        raise BadInput(
            f"training needs PyTorch {_MIN_VERSION} or later, not {version}. "
            "Run: pip install --upgrade torch"
        )
