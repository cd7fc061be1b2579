"""Hugging Face models from their configs alone. No weights and no code are ever fetched."""

import json
import os
import re
import warnings
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from allreduce_bench.cases.hugging_face import CONFIG, is_on_the_hub, short_name
from allreduce_bench.errors import BadInput, first_line
from allreduce_bench.frameworks.loading import uncollected
from allreduce_bench.frameworks.torch import is_out_of_memory, load_torch, torch_missing
from allreduce_bench.text import read_text
from allreduce_bench.units import MIB

Config = dict[str, Any]

_LARGEST_CONFIG = 16 * MIB
_MOST_LAYERS = 10_000
# Settings that would have transformers fetch kernels or weights, or build other than float32.
_DROPPED = re.compile(
    r"_.*|.*_implementation|auto_map|quantization_config|(torch_)?dtype|use_pretrained_backbone"
)
# For a config that names no class, the first of these that its model type has.
_HEADS = ("MASKED_LM", "CAUSAL_LM", "IMAGE_CLASSIFICATION")


def transformers_missing() -> str | None:
    missing = ["torch"] if torch_missing() else []
    if find_spec("transformers") is None:
        missing.append("transformers")
    if not missing:
        return None
    return (
        f"a Hugging Face model needs {' and '.join(missing)}, which this Python lacks. Run: pip "
        f"install {' '.join(missing)}"
    )


@cache
def load_transformers() -> Any:
    if problem := transformers_missing():
        raise BadInput(problem)
    load_torch()
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        with uncollected():
            import_module("transformers.modeling_utils")
    except (ImportError, OSError, RuntimeError) as error:
        raise BadInput(f"transformers does not load: {first_line(error)}. Reinstall it") from None
    return import_module("transformers")


def read_config(model: str) -> Config:
    """Of a name on the Hub, a folder or a file."""
    path = _download(model) if is_on_the_hub(model) else Path(model).expanduser()
    if path.is_dir():
        path /= CONFIG
    try:
        config = json.loads(read_text(path, _LARGEST_CONFIG))
    except (json.JSONDecodeError, RecursionError) as error:
        raise BadInput(f"{path} is not JSON: {error}. Give the model's {CONFIG}") from None
    if not (isinstance(config, dict) and isinstance(config.get("model_type"), str)):
        raise BadInput(f"{path} has no model_type. Give the {CONFIG} of a transformers model")
    return config


def _download(name: str) -> Path:
    load_transformers()
    hub = import_module("huggingface_hub")
    try:
        return Path(hub.hf_hub_download(name, CONFIG))
    except Exception as error:  # of the Hub, of its HTTP library or of the disk
        causes = {
            "GatedRepoError": "it is gated, so accept its terms and run: hf auth login",
            "RepositoryNotFoundError": "it has no such model that you may read",
            "LocalEntryNotFoundError": "it cannot be reached, and the model is not in the cache",
        }
        cause = causes.get(type(error).__name__, first_line(error))
        raise BadInput(
            f"{name} is not a file or folder here, and the Hugging Face Hub does not give it: "
            f"{cause}. Check the name, or copy its {CONFIG} here and give that"
        ) from None


def build_model(name: str, config: Config) -> Any:
    """In float32 with random weights, on torch's default device."""
    transformers = load_transformers()
    model_class = _named_class(name, config)
    try:
        settings = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(_cleaned(config))
        if getattr(settings.get_text_config(), "num_hidden_layers", 0) not in range(
            _MOST_LAYERS + 1
        ):
            raise ValueError(f"it must have from 0 to {_MOST_LAYERS} layers")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return (model_class or _usual_class(settings))(settings)
    except Exception as error:  # each model checks its config in its own way
        if is_out_of_memory(error):
            raise
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise BadInput(f"transformers cannot build {name}: {cause}. Check its config") from None


def _named_class(name: str, config: Config) -> Any:
    transformers, kind = load_transformers(), config["model_type"]
    listed = config.get("architectures")
    named = str(listed[0] if isinstance(listed, list) else listed) if listed else None
    found = getattr(transformers, named, None) if named else None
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


def _usual_class(settings: Any) -> Any:
    transformers = load_transformers()
    heads = ("SEQ_TO_SEQ_CAUSAL_LM",) if getattr(settings, "is_encoder_decoder", False) else _HEADS
    for head in heads:
        if type(settings) in (classes := getattr(transformers, f"MODEL_FOR_{head}_MAPPING")):
            found = classes[type(settings)]
            return found[0] if isinstance(found, tuple) else found
    return transformers.MODEL_MAPPING[type(settings)]


def _cleaned(config: Config) -> Config:
    kept = {
        key: _cleaned(value) if isinstance(value, dict) and key.endswith("config") else value
        for key, value in config.items()
        if not _DROPPED.fullmatch(key)
    }
    # Ranks that skip different layers would wait for each other's gradients.
    return kept | {key: 0.0 for key in kept if key.endswith("layerdrop")}


def gradient_tensors(model: str) -> tuple[str, list[int]]:
    """The name and the trainable tensors' element counts. Tied weights count once."""
    name, config = short_name(model), read_config(model)
    load_transformers()
    with load_torch().device("meta"):
        parameters = build_model(name, config).parameters()
    counts = [tensor.numel() for tensor in parameters if tensor.requires_grad and tensor.numel()]
    return name, counts
