"""Building the PyTorch model that --model names."""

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

from allreduce_bench.backends.registry import import_object
from allreduce_bench.cases.hugging_face import short_name
from allreduce_bench.cases.models import HUGGING_FACE
from allreduce_bench.errors import BadInput, choose, first_line
from allreduce_bench.frameworks.loading import is_out_of_memory
from allreduce_bench.frameworks.transformers import build_model, load_transformers, read_config
from allreduce_bench.world import World
from model_bench import catalog, inputs
from model_bench.catalog import IMAGENET_SIZE, LANGUAGE_MODELS, canonical_name, model_kind
from model_bench.datasets import Dataset, Shape
from model_bench.inputs import ArraySpec, BuiltModel, refuse_ignored_flags, sequence_length_for
from model_bench.settings import Settings
from model_bench.torch import vision
from model_bench.torch.tasks import InputSpecs, Task, example_task, synthetic_task
from model_bench.torch.transformer import LanguageModel

_GIVE_BATCH = "Give a module:function that returns the model, an example batch and a loss"
_IMAGE_MODELS = {
    "ResNet50": vision.resnet50,
    "SmallCNN": vision.small_cnn,
    "DeepMLP": vision.deep_mlp,
}


@contextmanager
def errors_as_bad_input(what: str, remedy: str) -> Iterator[None]:
    """Turn any error of a user's model, except running out of memory, into BadInput."""
    try:
        yield
    except Exception as error:
        if isinstance(error, BadInput) or is_out_of_memory(error):
            raise
        raise BadInput(f"{what}: {first_line(error).rstrip('.')}. {remedy}") from None


class ModelMaker:
    """Resolves --model once, which is collective. Each call then builds and checks a new model."""

    def __init__(self, settings: Settings, data: Dataset | None, world: World) -> None:
        self._settings, self._data = settings, data
        self.name, self._kind = canonical_name(settings.model), model_kind(settings.model)
        self.config_digest = None
        self._seen_models = WeakSet[nn.Module]()
        self._build: Callable[[], BuiltModel] = lambda: BuiltModel(self._build_named_model())
        if self._kind == "function":
            length = settings.sequence_length
            function = world.run_or_fail_all(lambda: import_object(self.name))
            self._build = partial(inputs.call_model_function, self.name, function, length)
        elif self._kind == "hugging face":
            self.name, config = world.run_on_rank_0(
                lambda: (short_name(settings.model), read_config(settings.model))
            )
            world.run_or_fail_all(load_transformers)
            self.config_digest = sha256(json.dumps(config, sort_keys=True).encode()).hexdigest()[:8]
            self._build = lambda: BuiltModel(build_model(self.name, config))
        else:
            world.run_or_fail_all(self._check_name_is_known)

    def _check_name_is_known(self) -> None:
        try:
            choose("model", self.name, [*_IMAGE_MODELS, *LANGUAGE_MODELS])
        except BadInput as error:
            raise BadInput(
                f"{error}; or give module:function, or {HUGGING_FACE}. Keras's applications need "
                "--framework keras"
            ) from None

    def weight_bytes(self) -> int:
        """Return the weights' size from the meta device, or 0 for a function, as that may fail."""
        if self._kind == "function":
            return 0
        with torch.device("meta"):
            return sum(weight.nbytes for weight in self._build().model.parameters())

    def __call__(self) -> Task:
        name, settings = self.name, self._settings
        with errors_as_bad_input(f"cannot build {name}", "Check --model"):
            built = self._build()
        self._check_model(built.model)
        if built.inputs is not None:
            with errors_as_bad_input(f"{name} fails on its example batch", "Check that batch"):
                task = example_task(name, built)
        else:
            specs = self._input_specs(built.model)
            first = next(iter(specs.values() if isinstance(specs, dict) else specs))
            assert isinstance(first, ArraySpec)
            takes = f"{first.shape[0]} tokens" if first.values else f"an input of {first.shape}"
            fix = "lower --sequence-length" if first.values else "give another --image-size"
            with errors_as_bad_input(f"{name} fails on {takes}", f"{_GIVE_BATCH}, or {fix}"):
                task = synthetic_task(built, specs, settings.seed or 0)
        refuse_ignored_flags(name, settings, task.shape, task.sequence_length, bool(task.classes))
        inputs.check_classes(name, task.classes or 0, self._data.classes if self._data else None)
        return task

    def _check_model(self, model: object) -> None:
        if hasattr(model, "trainable_variables"):
            raise BadInput(f"{self.name} gives a Keras model. Pass --framework keras")
        if not isinstance(model, nn.Module):
            raise BadInput(
                f"{self.name} gives {type(model).__name__}, not a torch.nn.Module. Return one"
            )
        if isinstance(model, torch.jit.ScriptModule):
            raise BadInput(f"{self.name} gives TorchScript. Return the unscripted module")
        if model in self._seen_models:
            raise BadInput(f"{self.name} gave the same model twice. Build a new one in each call")
        self._seen_models.add(model)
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

    def _build_named_model(self) -> nn.Module:
        if config := LANGUAGE_MODELS.get(self.name):
            return LanguageModel(config)
        default = catalog.IMAGENET_CLASSES if self.name == "ResNet50" else catalog.SMALL_CLASSES
        classes = self._data.classes if self._data else default
        return _IMAGE_MODELS[self.name](self._image_shape(), classes)

    def _image_shape(self) -> Shape:
        shape: Shape = (IMAGENET_SIZE, IMAGENET_SIZE, 3)
        if self.name != "ResNet50":
            shape = (self._data and self._data.shape) or catalog.SMALL_IMAGE
        size = self._settings.image_size
        return (size, size, shape[2]) if size else shape

    def _input_specs(self, model: nn.Module) -> InputSpecs:
        """Return the shape and the range of values of each of the model's inputs."""
        if self._kind == "image":
            height, width, channels = self._image_shape()
            return [ArraySpec((channels, height, width))]
        if config := LANGUAGE_MODELS.get(self.name):
            tokens = self._token_spec(config.vocabulary, config.positions, config.default_length)
            return (
                [tokens, ArraySpec(tokens.shape, range(2))] if config.is_bidirectional else [tokens]
            )
        if hasattr(model, "main_input_name"):
            return self._hugging_face_specs(model)
        return [self._spec_from_first_layer(model)]

    def _token_spec(
        self, vocabulary: int, longest: int | None, default: int = catalog.DEFAULT_SEQUENCE_LENGTH
    ) -> ArraySpec:
        length = sequence_length_for(self.name, self._settings.sequence_length, default, longest)
        return ArraySpec((length,), range(vocabulary))

    def _hugging_face_specs(self, model: Any) -> InputSpecs:
        config, text = model.config, model.config.get_text_config()
        if model.main_input_name == "pixel_values" and hasattr(config, "num_channels"):
            size = self._settings.image_size or getattr(config, "image_size", IMAGENET_SIZE)
            sides = tuple(size) if isinstance(size, list | tuple) else (size, size)
            return {"pixel_values": ArraySpec((config.num_channels, *sides))}
        if model.main_input_name != "input_ids" or not hasattr(text, "vocab_size"):
            raise BadInput(
                f"{self.name} takes {model.main_input_name}, and only tokens and images can be "
                f"generated. {_GIVE_BATCH}"
            )
        config.use_cache = text.use_cache = False
        if getattr(text, "pad_token_id", None) is None:  # a decoder's classifier requires one
            text.pad_token_id = 0
        tokens = self._token_spec(text.vocab_size, _max_sequence_length(model, text))
        if "decoder_input_ids" in inspect.signature(model.forward).parameters:
            return {"input_ids": tokens, "decoder_input_ids": tokens}
        return {"input_ids": tokens}

    def _spec_from_first_layer(self, model: nn.Module) -> ArraySpec:
        known = (nn.Embedding, nn.Conv2d, nn.Linear)
        # A Linear that comes after one of these does not show what the model takes.
        others = (nn.MultiheadAttention, nn.RNNBase, nn.Conv1d, nn.Conv3d, nn.EmbeddingBag)
        layer = next((m for m in model.modules() if isinstance(m, known + others)), None)
        if isinstance(layer, nn.Embedding):
            return self._token_spec(layer.num_embeddings, None)
        if isinstance(layer, nn.Conv2d):
            own = self._data.shape[:2] if self._data and self._data.shape else None
            size = self._settings.image_size
            sides = (size, size) if size else own or (IMAGENET_SIZE, IMAGENET_SIZE)
            return ArraySpec((layer.in_channels, *sides))
        if not isinstance(layer, nn.Linear):
            raise BadInput(f"cannot tell what {self.name} takes. {_GIVE_BATCH}")
        return ArraySpec((layer.in_features,))


def _max_sequence_length(model: nn.Module, config: object) -> int | None:
    longest = getattr(config, "max_position_embeddings", None) or getattr(config, "n_positions", 0)
    for name, layer in model.named_modules():
        # RoBERTa and similar models number their positions from after the padding index.
        if name.endswith("position_embeddings") and getattr(layer, "padding_idx", None) is not None:
            return int(layer.num_embeddings - layer.padding_idx - 1)
    return int(longest) if longest and longest > 0 else None
