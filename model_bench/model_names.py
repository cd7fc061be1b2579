"""What kind of model `--model` names, and whose it is, told without loading a framework."""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from allreduce_bench.cases.hugging_face import is_hugging_face
from model_bench.catalog import IMAGE_MODELS, LANGUAGE_MODELS

Kind = Literal["image", "language", "keras file", "function", "hugging face", "other"]

_SPELLINGS = {name.lower(): name for name in (*IMAGE_MODELS, *LANGUAGE_MODELS)}
_SPELLINGS["bert"] = "BERT-base"
_PACKAGES = {
    "keras": {"keras", "tensorflow", "keras_hub", "keras_nlp", "keras_cv"},
    "torch": {"torch", "torchvision", "timm", "transformers", "lightning", "pytorch_lightning"},
}


def spelling(model: str) -> str:
    """A built-in model's own, whatever the letter case."""
    return _SPELLINGS.get(model.strip().lower(), model)


def kind_of(model: str) -> Kind:
    if spelling(model) in IMAGE_MODELS:
        return "image"
    if spelling(model) in LANGUAGE_MODELS:
        return "language"
    if model.lower().endswith((".keras", ".h5")):
        return "keras file"
    if ":" in model and ("/" not in model or ".py:" in model):
        return "function"
    return "hugging face" if is_hugging_face(model) else "other"


def framework_of_function(model: str) -> str | None:
    """The one that its module imports, or else the modules beside it that that one imports."""
    modules, seen = {model.partition(":")[0]}, set[str]()
    own_package = model.partition(":")[0].partition(".")[0]
    while modules:
        words = {word for module in modules for word in module.split(".")}
        if found := [name for name, packages in _PACKAGES.items() if words & packages]:
            return found[0] if len(found) == 1 else None
        seen |= modules
        modules = {name for module in modules for name in _imports(module, own_package)} - seen
    return None


def _imports(module: str, own_package: str) -> Iterator[str]:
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
        return  # importing it will say what is wrong
    package = parts if source.name == "__init__.py" else parts[:-1]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            above = package[: len(package) + 1 - node.level] if node.level else []
            base = ".".join([*above, *filter(None, [node.module])])
            yield from (base, *(f"{base}.{alias.name}" for alias in node.names))
