"""Building the Keras model that --model names."""

import re
from collections.abc import Callable
from functools import partial
from inspect import getmembers, isfunction
from pathlib import Path

from allreduce_bench.backends.registry import import_object
from allreduce_bench.cases.models import HUGGING_FACE
from allreduce_bench.errors import BadInput, choose, first_line
from model_bench import catalog, inputs
from model_bench.catalog import LANGUAGE_MODELS, canonical_name, model_kind
from model_bench.datasets import Dataset, Shape
from model_bench.inputs import BuiltModel, call_model_function, refuse_ignored_flags
from model_bench.keras.runtime import keras, tf
from model_bench.keras.tasks import Model, Task, example_task, synthetic_task
from model_bench.keras.transformer import build_transformer
from model_bench.settings import Settings


def _small_cnn(shape: Shape, classes: int) -> Model:
    layers = [keras.Input(shape)]
    for filters in (16, 32):
        layers.append(keras.layers.Conv2D(filters, 3, padding="same", activation="relu"))
        layers.append(keras.layers.AveragePooling2D(2, padding="same"))
    layers += [keras.layers.Flatten(), keras.layers.Dense(128, "relu"), keras.layers.Dense(classes)]
    return keras.Sequential(layers)


def _deep_mlp(shape: Shape, classes: int) -> Model:
    hidden = [keras.layers.Dense(256, "relu", kernel_initializer="he_normal") for _ in range(8)]
    return keras.Sequential(
        [keras.Input(shape), keras.layers.Flatten(), *hidden, keras.layers.Dense(classes)]
    )


_SMALL_MODELS = {"SmallCNN": _small_cnn, "DeepMLP": _deep_mlp}


class ModelMaker:
    """Resolves --model once. Each call then builds and checks a new model."""

    def __init__(self, settings: Settings, data: Dataset | None) -> None:
        self._settings = settings
        self._data_shape = data.shape if data else None
        self._classes = data.classes if data else None
        name, kind = canonical_name(settings.model), model_kind(settings.model)
        self._build: Callable[[], BuiltModel]
        if kind == "keras file":
            self.name, self._build = Path(name).name, lambda: BuiltModel(_load_saved_model(name))
        elif kind == "function":
            self.name, function = name, import_object(name)
            self._build = partial(call_model_function, name, function, settings.sequence_length)
        else:
            applications = [name for name, _ in getmembers(keras.applications, isfunction)]
            try:
                self.name = choose("model", name, [*_SMALL_MODELS, *LANGUAGE_MODELS, *applications])
            except BadInput as error:
                raise BadInput(f"{error}; or give module:function, or {HUGGING_FACE}") from None
            self._build = lambda: BuiltModel(self._build_named_model())

    def __call__(self) -> Task:
        name, settings = self.name, self._settings
        previous_policy = keras.config.dtype_policy()
        try:
            if settings.precision == "bf16":
                keras.config.set_dtype_policy("mixed_bfloat16")
            task = self._make_task(self._build())
        except (MemoryError, BadInput, tf.errors.ResourceExhaustedError):
            raise
        except Exception as error:  # a user's function can fail in any way
            raise BadInput(
                f"cannot build {name}: {_error_cause(error)}. Check --model, --image-size and "
                "--sequence-length"
            ) from None
        finally:
            keras.config.set_dtype_policy(previous_policy)
        if not task.model.trainable_variables:
            raise BadInput(f"{name} has nothing to train. Unfreeze a layer")
        if settings.precision == "bf16" and task.precision != "bf16":
            raise BadInput(
                f"the layers of {name} have a dtype of their own. Drop --precision, or build them "
                "with the policy mixed_bfloat16"
            )
        refuse_ignored_flags(name, settings, task.shape, task.sequence_length, bool(task.classes))
        inputs.check_classes(name, task.classes or 0, self._classes)
        return task

    def _make_task(self, built: BuiltModel) -> Task:
        if not isinstance(built.model, keras.Model):
            if hasattr(built.model, "named_parameters"):
                raise BadInput(f"{self.name} gives a PyTorch model. Pass --framework torch")
            kind = type(built.model).__name__
            raise BadInput(f"{self.name} gives {kind}, not a keras.Model. Return one")
        if built.inputs is None:
            return synthetic_task(self.name, built, self._settings)
        return example_task(self.name, built)

    def _build_named_model(self) -> Model:
        size = self._settings.image_size
        if config := LANGUAGE_MODELS.get(self.name):
            asked, default = self._settings.sequence_length, config.default_length
            length = inputs.sequence_length_for(self.name, asked, default, config.positions)
            return build_transformer(config, length)
        if self.name in _SMALL_MODELS:
            image = self._data_shape or catalog.SMALL_IMAGE
            image = (size, size, image[2]) if size else image
            return _SMALL_MODELS[self.name](image, self._classes or catalog.SMALL_CLASSES)
        build = getattr(keras.applications, self.name)
        classes = self._classes or catalog.IMAGENET_CLASSES
        return build(weights=None, input_shape=size and (size, size, 3), classes=classes)


def _error_cause(error: Exception) -> str:
    """Return why Keras failed. Its message names the layer first, and has the cause in bold."""
    bold = re.search(r"\x1b\[1m(.*)", str(error))
    return re.sub(r"\x1b\[0m|\{\{.*?\}\} ", "", bold[1]) if bold else first_line(error)


def _load_saved_model(path: str) -> Model:
    if not Path(path).is_file():
        raise BadInput(f"there is no {path}. Check the path; every host needs the file")
    return keras.saving.load_model(path, compile=False)
