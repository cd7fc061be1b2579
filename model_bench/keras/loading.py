"""The way into this package. Importing it does not yet load TensorFlow."""

import os

from allreduce_bench.frameworks.loading import horovod_missing, load_tensorflow, tensorflow_missing
from allreduce_bench.host import cores_of, own_facts
from allreduce_bench.world import Launcher, World
from model_bench.settings import Settings
from model_bench.trainer import Framework

NAME = "TensorFlow"


def is_installed() -> bool:
    return not tensorflow_missing()


def why_missing(settings: Settings) -> str | None:
    if settings.backend == "horovod":
        return horovod_missing()
    problem = tensorflow_missing()
    return problem and f"{problem}. Or train with PyTorch: --framework torch"


def before_joining(settings: Settings, launcher: Launcher) -> None:
    if launcher.transport == "horovod":
        if settings.fusion_size:  # Horovod reads it as it starts, which joining makes it do
            os.environ["HOROVOD_FUSION_THRESHOLD"] = str(settings.fusion_size)
        # Joining runs TensorFlow, which fixes its threads before the ranks can compare notes.
        from model_bench.keras.resources import set_threads

        alike = [own_facts()] * launcher.local_size
        set_threads(settings, cores_of(alike, 0), launcher.spans_hosts)


def load(settings: Settings, world: World) -> Framework:
    world.run_or_fail_all(load_tensorflow)
    from model_bench.keras.trainer import KerasFramework

    return KerasFramework(settings, world)
