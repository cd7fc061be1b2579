"""Hugging Face models from their configs alone. No weights and no code are ever fetched."""

import json
import os
import re
import tempfile
import warnings
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from allreduce_bench.cases.hugging_face import CONFIG, is_on_the_hub, short_name
from allreduce_bench.errors import BadInput, first_line
from allreduce_bench.frameworks.loading import import_framework, is_out_of_memory, load_torch
from allreduce_bench.text import read_text
from allreduce_bench.units import MIB

if TYPE_CHECKING:
    from torch.nn import Module

Config = dict[str, Any]  # as in the JSON file
_MAX_CONFIG_BYTES = 16 * MIB
_MAX_LAYERS = 10_000
# Settings that would have transformers fetch kernels or weights, or build other than float32.
_DROPPED_KEYS = re.compile(
    r"_.*|.*_implementation|auto_map|configuration_files|quantization_config|(torch_)?dtype|use_pretrained_backbone"
)
# For a config that names no class, the first of these that its model type has.
_HEADS = ("MASKED_LM", "CAUSAL_LM", "IMAGE_CLASSIFICATION")


def transformers_missing() -> str | None:
    """Return a message that names the packages to install, or None."""
    missing = [package for package in ("torch", "transformers") if not find_spec(package)]
    lack = f"a Hugging Face model needs {' and '.join(missing)}, which this Python lacks"
    return f"{lack}. Run: pip install {' '.join(missing)}" if missing else None


def require_transformers_for(model: str) -> None:
    """Refuse a model's bad path, or else the lack of its packages, without loading them."""
    if not is_on_the_hub(model):
        read_config(model)
    if problem := transformers_missing():
        raise BadInput(problem)


@cache
def load_transformers() -> ModuleType:
    if problem := transformers_missing():
        raise BadInput(problem)
    load_torch()
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    import_framework("transformers.modeling_utils", "transformers")
    return import_module("transformers")


def read_config(model: str) -> Config:
    """Return the config of a model, given its name on the Hub, its folder or the file."""
    path = _download_config(model) if is_on_the_hub(model) else Path(model).expanduser()
    if path.is_dir():
        path /= CONFIG
    try:
        config = json.loads(read_text(path, _MAX_CONFIG_BYTES))
    except (json.JSONDecodeError, RecursionError) as error:
        raise BadInput(f"{path} is not JSON: {error}. Give the model's {CONFIG}") from None
    if not (isinstance(config, dict) and isinstance(config.get("model_type"), str)):
        raise BadInput(f"{path} has no model_type. Give the {CONFIG} of a transformers model")
    return config


def _download_config(name: str) -> Path:
    load_transformers()
    try:
        return Path(import_module("huggingface_hub").hf_hub_download(name, CONFIG))
    except Exception as error:  # from the Hub, its HTTP library or the disk
        causes = {
            "GatedRepoError": "the model is gated, so accept its terms and run: hf auth login",
            "RepositoryNotFoundError": "it has no such model that you may read",
            "LocalEntryNotFoundError": "it cannot be reached, and the model is not in the cache",
        }
        cause = causes.get(type(error).__name__, first_line(error))
        raise BadInput(
            f"{name} is not a file or folder here, and the Hugging Face Hub did not send it: "
            f"{cause}. Check the name, or copy its {CONFIG} here and give that"
        ) from None


def build_model(name: str, config: Config, default_head: str | None = None) -> "Module":
    """Return the model in float32 with random weights, on torch's default device."""
    model_class = _named_class(name, config)
    try:
        parsed = _parse_config(_safe_config(config))
        if getattr(parsed.get_text_config(), "num_hidden_layers", 0) not in range(_MAX_LAYERS + 1):
            raise ValueError(f"it must have from 0 to {_MAX_LAYERS} layers")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return (model_class or _default_class(parsed, default_head))(parsed)
    except Exception as error:  # each model checks its config in its own way
        if is_out_of_memory(error):
            raise
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise BadInput(f"transformers cannot build {name}: {cause}. Check its config") from None


def _parse_config(config: Config) -> Any:
    """Return transformers' own reading of a config, which it decodes in ways that JSON does not."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, CONFIG).write_text(json.dumps(config))
        return load_transformers().AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _named_class(name: str, config: Config) -> "type[Module] | None":
    """Return the class that the config names, if any. Refuse a model that transformers lacks."""
    transformers, kind = load_transformers(), config["model_type"]
    listed = config.get("architectures")
    named = str(listed[0] if isinstance(listed, list) else listed) if listed else None
    # FSDP2 puts its name before that of the class that it wraps.
    found = getattr(transformers, named.removeprefix("FSDP"), None) if named else None
    is_a_model = isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)
    if kind in transformers.CONFIG_MAPPING and (is_a_model or not named):
        return found
    unknown = named if kind in transformers.CONFIG_MAPPING else f"the model type {kind!r}"
    if config.get("auto_map"):
        raise BadInput(
            f"{name} needs code of its own for {unknown}, and remote code is never run. Build it "
            "in a function, and give model_bench that as module:function"
        )
    raise BadInput(
        f"{name} needs {unknown}, which transformers {transformers.__version__} lacks. Check its "
        "config, or run: pip install --upgrade transformers"
    )


def _default_class(parsed: object, preferred_head: str | None) -> "type[Module]":
    """Return the model class to use for a config that names none."""
    transformers = load_transformers()
    heads = ("SEQ_TO_SEQ_CAUSAL_LM",) if getattr(parsed, "is_encoder_decoder", False) else _HEADS
    names = filter(None, (preferred_head, *heads))
    tables = (getattr(transformers, f"MODEL_FOR_{head}_MAPPING") for head in names)
    table = next((table for table in tables if type(parsed) in table), transformers.MODEL_MAPPING)
    found: type[Module] | tuple[type[Module], ...] = table[type(parsed)]
    return found[0] if isinstance(found, tuple) else found


def _safe_config(config: Config) -> Config:
    """Return the config without `_DROPPED_KEYS`, and with every layerdrop at zero."""
    kept = {
        key: _safe_config(value) if isinstance(value, dict) and key.endswith("config") else value
        for key, value in config.items()
        if not _DROPPED_KEYS.fullmatch(key)
    }
    # Ranks that skip different layers would wait for each other's gradients.
    return kept | {key: 0.0 for key in kept if key.endswith("layerdrop")}


def gradient_tensors(model: str) -> tuple[str, list[int]]:
    """Return the model's short name and its trainable tensors' sizes. Tied weights count once."""
    name, config = short_name(model), read_config(model)
    load_transformers()
    import torch

    with torch.device("meta"):
        parameters = build_model(name, config).parameters()
    return name, [each.numel() for each in parameters if each.requires_grad and each.numel()]
