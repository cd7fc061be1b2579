"""Building the model that was asked for."""

import inspect
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from allreduce_bench.backends.registry import import_named
from allreduce_bench.cases.models import HUGGING_FACE
from allreduce_bench.errors import BadInput, choose, first_line
from model_bench.catalog import IMAGENET_CLASSES, LANGUAGE_MODELS, SMALL_CLASSES, SMALL_IMAGE
from model_bench.datasets import Dataset, Shape
from model_bench.examples import (
    Returned,
    call_function,
    check_classes,
    refuse_unmet_flags,
    sequence_length_for,
)
from model_bench.keras.framework import keras, tf
from model_bench.keras.tasks import Model, Task, example_task, synthetic_task
from model_bench.keras.transformer import transformer
from model_bench.model_names import kind_of, spelling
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


_SMALL = {"SmallCNN": _small_cnn, "DeepMLP": _deep_mlp}


class ModelMaker:
    def __init__(self, settings: Settings, data: Dataset | None) -> None:
        self._settings = settings
        self._data_shape = data.shape if data else None
        self._classes = data.classes if data else None
        name, kind = spelling(settings.model), kind_of(settings.model)
        self._build: Callable[[], Returned]
        if kind == "keras file":
            self.name, self._build = Path(name).name, lambda: Returned(_load(name))
        elif kind == "function":
            self.name = name
            self._build = partial(call_function, name, import_named(name), settings.sequence_length)
        else:
            applications = [
                n for n, found in vars(keras.applications).items() if inspect.isfunction(found)
            ]
            try:
                self.name = choose(
                    "model", name, [*_SMALL, *LANGUAGE_MODELS, *sorted(applications)]
                )
            except BadInput as error:
                raise BadInput(f"{error}; or give module:function, or {HUGGING_FACE}") from None
            self._build = lambda: Returned(self._built_in())

    def __call__(self) -> Task:
        name, settings = self.name, self._settings
        usual = keras.config.dtype_policy()
        try:
            if settings.precision == "bf16":
                keras.config.set_dtype_policy("mixed_bfloat16")
            task = self._task(self._build())
        except (MemoryError, BadInput, tf.errors.ResourceExhaustedError):
            raise
        except Exception as error:  # a user's function can fail in any way
            raise BadInput(
                f"cannot build {name}: {_cause(error)}. Check --model, --image-size and "
                "--sequence-length"
            ) from None
        finally:
            keras.config.set_dtype_policy(usual)
        if not task.model.trainable_variables:
            raise BadInput(f"{name} has nothing to train. Unfreeze a layer")
        if settings.precision == "bf16" and task.precision != "bf16":
            raise BadInput(
                f"the layers of {name} have a dtype of their own. Drop --precision, or build them "
                "with the policy mixed_bfloat16"
            )
        refuse_unmet_flags(name, settings, task.shape, task.sequence_length, bool(task.classes))
        check_classes(name, task.classes or 0, self._classes)
        return task

    def _task(self, returned: Returned) -> Task:
        if not isinstance(returned.model, keras.Model):
            if hasattr(returned.model, "named_parameters"):
                raise BadInput(f"{self.name} gives a PyTorch model. Pass --framework torch")
            kind = type(returned.model).__name__
            raise BadInput(f"{self.name} gives {kind}, not a keras.Model. Return one")
        if returned.inputs is None:
            return synthetic_task(self.name, returned, self._settings)
        return example_task(self.name, returned)

    def _built_in(self) -> Model:
        size = self._settings.image_size
        if shape := LANGUAGE_MODELS.get(self.name):
            asked = self._settings.sequence_length
            length = sequence_length_for(self.name, asked, shape.usual_length, shape.positions)
            return transformer(shape, length)
        if self.name in _SMALL:
            image = self._data_shape or SMALL_IMAGE
            image = (size, size, image[2]) if size else image
            return _SMALL[self.name](image, self._classes or SMALL_CLASSES)
        build = getattr(keras.applications, self.name)
        classes = self._classes or IMAGENET_CLASSES
        return build(weights=None, input_shape=size and (size, size, 3), classes=classes)


def _cause(error: Exception) -> str:
    """Keras puts which layer failed first, and why in bold further down."""
    bold = re.search(r"\x1b\[1m(.*)", str(error))
    return re.sub(r"\x1b\[0m|\{\{.*?\}\} ", "", bold[1]) if bold else first_line(error)


def _load(path: str) -> Model:
    if not Path(path).is_file():
        raise BadInput(f"there is no {path}. Check the path; every host needs the file")
    return keras.saving.load_model(path, compile=False)
