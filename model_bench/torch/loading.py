"""The way into this package. Importing it does not yet load PyTorch."""

from allreduce_bench.errors import BadInput
from allreduce_bench.frameworks.torch import load_torch, torch_missing
from allreduce_bench.frameworks.transformers import transformers_missing
from allreduce_bench.world import Launcher, World
from model_bench.model_names import kind_of
from model_bench.settings import Settings
from model_bench.trainer import Framework

NAME = "PyTorch"
_OLDEST = "2.8"  # the first whose FSDP lets its collectives be watched


def is_installed() -> bool:
    return not torch_missing()


def why_missing(settings: Settings) -> str | None:
    return transformers_missing() if kind_of(settings.model) == "hugging face" else torch_missing()


def before_joining(settings: Settings, launcher: Launcher) -> None:
    """torch's threads and devices can still be set afterwards."""


def load(settings: Settings, world: World) -> Framework:
    world.run_or_fail_all(_load_torch)
    from model_bench.torch.framework import TorchFramework

    return TorchFramework(world)


def _load_torch() -> None:
    if (version := load_torch().__version__) < _OLDEST:  # it compares as a version
        raise BadInput(
            f"training needs PyTorch {_OLDEST} or later, not {version}. Run: pip install --upgrade "
            "torch"
        )
