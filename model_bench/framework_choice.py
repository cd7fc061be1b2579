"""Which framework trains, and what it cannot do."""

from collections.abc import Iterator
from dataclasses import replace

from allreduce_bench.errors import BadInput
from allreduce_bench.job import runs_under_torchrun
from model_bench.catalog import BACKENDS, FRAMEWORKS, STRATEGIES
from model_bench.model_names import framework_of_function, kind_of
from model_bench.settings import Settings

_NAMES = {"keras": "Keras", "torch": "PyTorch"}


def with_framework(settings: Settings, was_asked: bool, installed: set[str]) -> Settings:
    framework, reason = (
        (settings.framework, "--framework") if was_asked else _choose(settings, installed)
    )
    for needed, flag in _needs(settings):
        if needed != framework:
            is_free = not was_asked and reason == "torchrun"
            raise BadInput(
                f"{flag} works only with {_NAMES[needed]}, and {reason} means {_NAMES[framework]}. "
                + (f"Drop it, or pass --framework {needed}" if is_free else "Drop one of them")
            )
    return replace(settings, framework=framework)


def _choose(settings: Settings, installed: set[str]) -> tuple[str, str]:
    """The framework, and what decided it."""
    kind, model = kind_of(settings.model), f"--model {settings.model}"
    needs = list(_needs(settings))
    if needs and needs[0][1] == model:
        return needs[0]
    if kind == "function" and (framework := framework_of_function(settings.model)):
        return framework, model
    if kind == "other":
        return ("keras" if "keras" in installed or not installed else "torch"), model
    if runs_under_torchrun():
        return "torch", "torchrun"
    if needs:
        return needs[0]
    if kind == "language" and installed != {"keras"}:
        return "torch", model
    return ("torch" if kind == "function" and installed == {"torch"} else "keras"), model


def _needs(settings: Settings) -> Iterator[tuple[str, str]]:
    """Each thing asked for that only one framework has, after that framework."""
    owners = {"keras file": "keras", "hugging face": "torch"}
    if owner := owners.get(kind_of(settings.model)):
        yield owner, f"--model {settings.model}"
    for name in settings.strategies:
        if len(STRATEGIES[name].frameworks) == 1:
            yield STRATEGIES[name].frameworks[0], f"--strategy {name}"
    takers = [name for name in FRAMEWORKS if settings.backend in BACKENDS[name]]
    if len(takers) == 1:
        yield takers[0], f"--backend {settings.backend}"
    flags = {
        "--xla": settings.xla,
        "--overlap off": settings.overlap == "off",
        "--resize-schedule": settings.resize_schedule,
        "--resize-from": settings.resize_from,
    }
    yield from (("keras", flag) for flag, is_given in flags.items() if is_given)
