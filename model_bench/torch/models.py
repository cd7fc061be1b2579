"""Building the model that was asked for."""

import inspect
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from hashlib import sha256
from typing import Any
from weakref import WeakSet

import torch
from torch import nn

from allreduce_bench.backends.registry import import_named
from allreduce_bench.cases.hugging_face import short_name
from allreduce_bench.cases.models import HUGGING_FACE
from allreduce_bench.errors import BadInput, choose, first_line
from allreduce_bench.frameworks.torch import is_out_of_memory
from allreduce_bench.frameworks.transformers import build_model, load_transformers, read_config
from allreduce_bench.world import World
from model_bench.catalog import (
    IMAGENET_CLASSES,
    IMAGENET_SIZE,
    LANGUAGE_MODELS,
    SMALL_CLASSES,
    SMALL_IMAGE,
    USUAL_SEQUENCE_LENGTH,
)
from model_bench.datasets import Dataset, Shape
from model_bench.examples import (
    RETURN_A_BATCH,
    Field,
    Returned,
    call_function,
    check_classes,
    refuse_unmet_flags,
    sequence_length_for,
)
from model_bench.model_names import kind_of, spelling
from model_bench.settings import Settings
from model_bench.torch import vision
from model_bench.torch.tasks import Fields, Task, example_task, synthetic_task
from model_bench.torch.transformer import LanguageModel

_IMAGE_MODELS = {
    "ResNet50": vision.resnet50,
    "SmallCNN": vision.small_cnn,
    "DeepMLP": vision.deep_mlp,
}


@contextmanager
def refusing(what: str, remedy: str) -> Iterator[None]:
    """A user's model can fail in any way."""
    try:
        yield
    except Exception as error:
        if isinstance(error, BadInput) or is_out_of_memory(error):
            raise
        raise BadInput(f"{what}: {first_line(error).rstrip('.')}. {remedy}") from None


class ModelMaker:
    """Making one is collective, as only rank 0 reads a Hugging Face config."""

    def __init__(self, settings: Settings, data: Dataset | None, world: World) -> None:
        self._settings, self._data = settings, data
        self.name, self._kind = spelling(settings.model), kind_of(settings.model)
        self.config_digest = None
        self._built = WeakSet[Any]()
        self._build: Callable[[], Returned] = lambda: Returned(self._built_in())
        if self._kind == "function":
            function = world.run_or_fail_all(lambda: import_named(self.name))
            self._build = partial(call_function, self.name, function, settings.sequence_length)
        elif self._kind == "hugging face":
            self.name, config = world.from_first_rank(
                lambda: (short_name(settings.model), read_config(settings.model))
            )
            world.run_or_fail_all(load_transformers)
            self.config_digest = sha256(json.dumps(config, sort_keys=True).encode()).hexdigest()[:8]
            self._build = lambda: Returned(build_model(self.name, config))
        else:
            world.run_or_fail_all(self._check_name)

    def _check_name(self) -> None:
        try:
            choose("model", self.name, [*_IMAGE_MODELS, *LANGUAGE_MODELS])
        except BadInput as error:
            raise BadInput(
                f"{error}; or give module:function, or {HUGGING_FACE}. Keras's applications need "
                "--framework keras"
            ) from None

    def weight_bytes(self) -> int:
        """Found without allocating them; 0 for a user's function, which may not bear that."""
        if self._kind == "function":
            return 0
        with torch.device("meta"):
            return sum(weight.nbytes for weight in self._build().model.parameters())

    def __call__(self) -> Task:
        name, settings = self.name, self._settings
        with refusing(f"cannot build {name}", "Check --model"):
            returned = self._build()
        self._check_model(returned.model)
        if returned.inputs is not None:
            with refusing(f"{name} fails on its example batch", "Check that batch"):
                task = example_task(name, returned)
        else:
            fields = self._fields(returned.model)
            first = next(iter(fields.values() if isinstance(fields, dict) else fields))
            assert isinstance(first, Field)
            takes = f"{first.shape[0]} tokens" if first.values else f"an input of {first.shape}"
            fix = "lower --sequence-length" if first.values else "give another --image-size"
            with refusing(f"{name} fails on {takes}", f"{RETURN_A_BATCH}, or {fix}"):
                task = synthetic_task(returned.model, fields, settings.seed or 0, returned.loss)
        refuse_unmet_flags(name, settings, task.shape, task.sequence_length, bool(task.classes))
        check_classes(name, task.classes or 0, self._data.classes if self._data else None)
        return task

    def _check_model(self, model: Any) -> None:
        if hasattr(model, "trainable_variables"):
            raise BadInput(f"{self.name} gives a Keras model. Pass --framework keras")
        if not isinstance(model, nn.Module):
            raise BadInput(
                f"{self.name} gives {type(model).__name__}, not a torch.nn.Module. Return one"
            )
        if isinstance(model, torch.jit.ScriptModule):
            raise BadInput(f"{self.name} gives TorchScript. Return the module that it was made of")
        if model in self._built:
            raise BadInput(f"{self.name} gave the same model twice. Build a new one in each call")
        self._built.add(model)
        dtypes = {weight.dtype for weight in model.parameters() if weight.requires_grad}
        if not dtypes:
            raise BadInput(f"{self.name} has nothing to train. Unfreeze a layer")
        if self._settings.precision == "bf16" and dtypes & {torch.float64, torch.float16}:
            raise BadInput(f"--precision bf16 needs float32 weights. Have {self.name} return them")
        if len(dtypes) > 1 or not dtypes.pop().is_floating_point:
            raise BadInput(
                f"{self.name} trains weights of several dtypes, or complex ones. Return "
                "model.float(), and for mixed precision pass --precision bf16"
            )

    def _built_in(self) -> Any:
        if shape := LANGUAGE_MODELS.get(self.name):
            return LanguageModel(shape)
        usual = IMAGENET_CLASSES if self.name == "ResNet50" else SMALL_CLASSES
        return _IMAGE_MODELS[self.name](self._image(), self._data.classes if self._data else usual)

    def _image(self) -> Shape:
        shape: Shape = (IMAGENET_SIZE, IMAGENET_SIZE, 3)
        if self.name != "ResNet50":
            shape = (self._data and self._data.shape) or SMALL_IMAGE
        size = self._settings.image_size
        return (size, size, shape[2]) if size else shape

    def _fields(self, model: Any) -> Fields:
        if self._kind == "image":
            height, width, channels = self._image()
            return [Field((channels, height, width))]
        if shape := LANGUAGE_MODELS.get(self.name):
            tokens = self._tokens(shape.vocabulary, shape.positions, shape.usual_length)
            return [tokens, Field(tokens.shape, range(2))] if shape.is_masked else [tokens]
        if hasattr(model, "main_input_name"):
            return self._fields_for_transformers(model)
        return [self._field_of_first_layer(model)]

    def _tokens(
        self, vocabulary: int, longest: int | None, usual: int = USUAL_SEQUENCE_LENGTH
    ) -> Field:
        length = sequence_length_for(self.name, self._settings.sequence_length, usual, longest)
        return Field((length,), range(vocabulary))

    def _fields_for_transformers(self, model: Any) -> Fields:
        config, text = model.config, model.config.get_text_config()
        if model.main_input_name == "pixel_values" and hasattr(config, "num_channels"):
            size = self._settings.image_size or getattr(config, "image_size", IMAGENET_SIZE)
            sides = tuple(size) if isinstance(size, list | tuple) else (size, size)
            return {"pixel_values": Field((config.num_channels, *sides))}
        if model.main_input_name != "input_ids" or not hasattr(text, "vocab_size"):
            raise BadInput(
                f"{self.name} takes {model.main_input_name}, and only tokens and images can be "
                f"made up. {RETURN_A_BATCH}"
            )
        config.use_cache = text.use_cache = False
        if getattr(text, "pad_token_id", None) is None:  # a decoder's classifier insists on one
            text.pad_token_id = 0
        tokens = self._tokens(text.vocab_size, _longest_sequence(model, text))
        if "decoder_input_ids" in inspect.signature(model.forward).parameters:
            return {"input_ids": tokens, "decoder_input_ids": tokens}
        return {"input_ids": tokens}

    def _field_of_first_layer(self, model: Any) -> Field:
        known = (nn.Embedding, nn.Conv2d, nn.Linear)
        # A Linear that comes after one of these does not show what the model takes.
        others = (nn.MultiheadAttention, nn.RNNBase, nn.Conv1d, nn.Conv3d, nn.EmbeddingBag)
        layer = next((m for m in model.modules() if isinstance(m, known + others)), None)
        if isinstance(layer, nn.Embedding):
            return self._tokens(layer.num_embeddings, None)
        if isinstance(layer, nn.Conv2d):
            own = self._data.shape[:2] if self._data and self._data.shape else None
            size = self._settings.image_size
            sides = (size, size) if size else own or (IMAGENET_SIZE, IMAGENET_SIZE)
            return Field((layer.in_channels, *sides))
        if not isinstance(layer, nn.Linear):
            raise BadInput(f"cannot tell what {self.name} takes. {RETURN_A_BATCH}")
        return Field((layer.in_features,))


def _longest_sequence(model: Any, config: Any) -> int | None:
    longest = getattr(config, "max_position_embeddings", None) or getattr(config, "n_positions", 0)
    for name, layer in model.named_modules():
        # RoBERTa and its kin number the positions from after their padding's.
        if name.endswith("position_embeddings") and getattr(layer, "padding_idx", None) is not None:
            return int(layer.num_embeddings - layer.padding_idx - 1)
    return int(longest) if longest and longest > 0 else None
