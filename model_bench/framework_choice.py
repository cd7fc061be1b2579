"""Choosing between Keras and PyTorch, before either is loaded."""

import ast
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from allreduce_bench.errors import BadInput
from allreduce_bench.job import runs_under_torchrun
from model_bench.catalog import BACKENDS, FRAMEWORKS, STRATEGIES, model_kind
from model_bench.settings import Settings

_DISPLAY_NAMES = {"keras": "Keras", "torch": "PyTorch"}
_PACKAGES = {
    "keras": {"keras", "tensorflow", "keras_hub", "keras_nlp", "keras_cv"},
    "torch": {"torch", "torchvision", "timm", "transformers", "lightning", "pytorch_lightning"},
}


def choose_framework(settings: Settings, is_explicit: bool, installed: set[str]) -> Settings:
    """Return the settings with their framework set, and refuse flags that it lacks."""
    framework, reason = settings.framework, "--framework"
    if not is_explicit:
        framework, reason = _default_framework(settings, installed)
    for required, flag in _framework_requirements(settings):
        if required != framework:
            override = f"Drop it, or pass --framework {required}"
            raise BadInput(
                f"{flag} works only with {_DISPLAY_NAMES[required]}, but {reason} selects "
                f"{_DISPLAY_NAMES[framework]}. "
                + (override if reason == "torchrun" else "Drop one of them")
            )
    return replace(settings, framework=framework)


def _default_framework(settings: Settings, installed: set[str]) -> tuple[str, str]:
    """Return the framework to use without --framework, and the flag or launcher that decided."""
    kind, model = model_kind(settings.model), f"--model {settings.model}"
    requirements = list(_framework_requirements(settings))
    if requirements and requirements[0][1] == model:
        return requirements[0]
    if kind == "function" and (framework := _framework_of_function(settings.model)):
        return framework, model
    if kind == "other":
        return ("keras" if "keras" in installed or not installed else "torch"), model
    if runs_under_torchrun():
        return "torch", "torchrun"
    if requirements:
        return requirements[0]
    if kind == "language" and installed != {"keras"}:
        return "torch", model
    return ("torch" if kind == "function" and installed == {"torch"} else "keras"), model


def _framework_requirements(settings: Settings) -> Iterator[tuple[str, str]]:
    """Yield (framework, flag) for each given flag that only one framework supports."""
    owners = {"keras file": "keras", "hugging face": "torch"}
    if owner := owners.get(model_kind(settings.model)):
        yield owner, f"--model {settings.model}"
    for name in settings.strategies:
        if len(STRATEGIES[name].frameworks) == 1:
            yield STRATEGIES[name].frameworks[0], f"--strategy {name}"
    supporting = [name for name in FRAMEWORKS if settings.backend in BACKENDS[name]]
    if len(supporting) == 1:
        yield supporting[0], f"--backend {settings.backend}"
    flags = {
        "--xla": settings.xla,
        "--overlap off": settings.overlap == "off",
        "--resize-schedule": settings.resize_schedule,
        "--resize-from": settings.resize_from,
    }
    yield from (("keras", flag) for flag, is_given in flags.items() if is_given)


def _framework_of_function(model: str) -> str | None:
    """Return the one framework that a `module:function` imports, or None if that is unclear.

    The search follows imports into the user's other modules, and runs none of them.
    """
    modules, seen = {model.partition(":")[0]}, set[str]()
    own_package = model.partition(":")[0].partition(".")[0]
    while modules:
        names = {word for module in modules for word in module.split(".")}
        if found := [name for name, packages in _PACKAGES.items() if names & packages]:
            return found[0] if len(found) == 1 else None
        seen |= modules
        modules = {name for one in modules for name in _imported_modules(one, own_package)} - seen
    return None


def _imported_modules(module: str, own_package: str) -> Iterator[str]:
    """Yield the names that a module's source imports, unless it is in a third-party package."""
    parts = module.split(".")
    folders = [
        folder
        for folder in (*sys.path, ".")
        if parts[0] == own_package or not folder.startswith((sys.prefix, sys.base_prefix))
    ]
    stems = [Path(folder, *parts) for folder in folders]
    paths = (path for stem in stems for path in (stem / "__init__.py", Path(f"{stem}.py")))
    try:
        source = next(path for path in paths if path.is_file())
        tree = ast.parse(source.read_bytes())
    except (StopIteration, OSError, SyntaxError, ValueError):
        return  # The real import will report the error.
    package = parts if source.name == "__init__.py" else parts[:-1]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            above = package[: len(package) + 1 - node.level] if node.level else []
            base = ".".join([*above, *filter(None, [node.module])])
            yield from (base, *(f"{base}.{alias.name}" for alias in node.names))
