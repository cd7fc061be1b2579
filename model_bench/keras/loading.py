"""The entry point of this package. Importing it does not load TensorFlow."""

import os

from allreduce_bench.frameworks.loading import horovod_missing, load_tensorflow, tensorflow_missing
from allreduce_bench.host import core_share, own_facts
from allreduce_bench.world import Launcher, World
from model_bench.settings import Settings
from model_bench.trainer import Framework

NAME = "TensorFlow"


def is_installed() -> bool:
    return not tensorflow_missing()


def missing_dependency(settings: Settings) -> str | None:
    """Return a message about a package that this run needs and lacks, or None."""
    if settings.backend == "horovod":
        return horovod_missing()
    problem = tensorflow_missing()
    return problem and f"{problem}. Or train with PyTorch: --framework torch"


def before_joining(settings: Settings, launcher: Launcher) -> None:
    """Under Horovod's own transport, make the settings that cannot be changed after joining."""
    if launcher.transport == "horovod":
        if settings.fusion_size:  # Joining starts Horovod, which reads this variable.
            os.environ["HOROVOD_FUSION_THRESHOLD"] = str(settings.fusion_size)
        # Joining runs TensorFlow, which fixes its threads before the ranks have exchanged facts.
        from model_bench.keras.runtime import set_threads

        local_ranks = [own_facts()] * launcher.local_size
        set_threads(settings, core_share(local_ranks, 0), launcher.spans_hosts)


def load(settings: Settings, world: World) -> Framework:
    world.run_or_fail_all(load_tensorflow)
    from model_bench.keras.framework import KerasFramework

    return KerasFramework(settings, world)
