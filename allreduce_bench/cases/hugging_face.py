"""Recognising a Hugging Face model in the value of `--model`, and naming it in rows."""

import re
from pathlib import Path

CONFIG = "config.json"
_ON_THE_HUB = re.compile(r"\w[\w.-]*/[\w.-]+")
# The Hub's oldest models can still be named without an owner.
_WITH_NO_OWNER = re.compile(
    r"(distil)?gpt2(-.+)?|openai-gpt|(distil|al|camem)?bert-\w+-.+|camembert-base"
    r"|(distil|xlm-)?roberta-.+|(t5|xlm|xlnet)-.+"
)


def is_hugging_face(model: str) -> bool:
    if model.lower().endswith((".safetensors", ".keras", ".h5")):
        return False
    is_a_path = "/" in model or model.lower().endswith(".json")
    return is_a_path or is_on_the_hub(model) or Path(model, CONFIG).is_file()


def is_on_the_hub(model: str) -> bool:
    """Return whether `model` is a Hub name. As in transformers, an existing path wins."""
    is_a_name = _ON_THE_HUB.fullmatch(model) or _WITH_NO_OWNER.fullmatch(model)
    return bool(is_a_name) and not model.lower().endswith(".json") and not Path(model).exists()


def short_name(model: str) -> str:
    """Return the model's name for rows, which is the same for a folder and its config."""
    if is_on_the_hub(model):
        return model
    path = Path(model).expanduser().absolute()
    if path.name != CONFIG and not path.is_dir():
        return path.name
    folder = (path if path.is_dir() else path.parent).resolve()
    if folder.parent.name == "snapshots":  # the Hub's cache: models--OWNER--NAME/snapshots/COMMIT
        return folder.parent.parent.name.removeprefix("models--").replace("--", "/")
    return folder.name
