"""Building the model that was asked for."""

import inspect
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from allreduce_bench.backends.registry import import_named
from allreduce_bench.errors import BadInput, choose, first_line
from model_bench.datasets import Shape
from model_bench.keras.framework import keras

Model = Any

_SMALL_SHAPE, _SMALL_CLASSES = (32, 32, 3), 10
_IMAGENET_SIZE, _IMAGENET_CLASSES = 224, 1000
# The fraction of all layers' outputs that training keeps at its peak, at the least.
_KEPT_ACTIVATIONS = 0.4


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
    """`data_shape` and `classes` are those of real data, if there is any."""

    def __init__(
        self,
        name: str,
        image_size: int | None,
        data_shape: Shape | None = None,
        classes: int | None = None,
    ) -> None:
        self._image_size, self._data_shape, self._classes = image_size, data_shape, classes
        self._build: Callable[[], Model]
        if name.lower().endswith((".keras", ".h5")):
            self.name, self._build = Path(name).name, lambda: _load(name)
        elif ":" in name:
            function: Any = import_named(name)
            self.name, self._build = name, function
        else:
            applications = [
                n for n, found in vars(keras.applications).items() if inspect.isfunction(found)
            ]
            self.name = choose("model", name, [*_SMALL, *sorted(applications)])
            self._build = self._small if self.name in _SMALL else self._application

    def __call__(self) -> Model:
        try:
            model = self._build()
        except (MemoryError, BadInput):
            raise
        except Exception as error:  # a user's function can fail in any way
            raise BadInput(
                f"cannot build {self.name}: {first_line(error)}. Check --model and --image-size"
            ) from None
        shapes: list[Any] = [getattr(model, side, None) for side in ("input_shape", "output_shape")]
        if not all(isinstance(shape, tuple) for shape in shapes) or len(shapes[1]) != 2:
            raise BadInput(
                f"{self.name} is not a Keras classifier with one input and one score per class. "
                "Start it with keras.Input, and end it with a Dense layer"
            )
        if not model.trainable_variables:
            raise BadInput(f"{self.name} has nothing to train. Unfreeze a layer")
        if self._classes and model.output_shape[1] < self._classes:
            raise BadInput(
                f"{self.name} has {model.output_shape[1]} outputs for {self._classes} classes. "
                "Widen its last layer"
            )
        return model

    def input_shape(self, model: Model) -> Shape:
        shape = model.input_shape[1:]
        sides = set(shape[:2]) - {None} if len(shape) == 3 else {0}
        if self._image_size and sides - {self._image_size}:
            raise BadInput(f"{self.name} takes inputs of {shape}. Drop --image-size")
        return tuple(side or self._image_size or _IMAGENET_SIZE for side in shape)

    def _small(self) -> Model:
        shape = self._data_shape or _SMALL_SHAPE
        if self._image_size:
            shape = (self._image_size, self._image_size, shape[2])
        return _SMALL[self.name](shape, self._classes or _SMALL_CLASSES)

    def _application(self) -> Model:
        shape = self._image_size and (self._image_size, self._image_size, 3)
        build = getattr(keras.applications, self.name)
        return build(weights=None, input_shape=shape, classes=self._classes or _IMAGENET_CLASSES)


def _load(path: str) -> Model:
    if not Path(path).is_file():
        raise BadInput(f"there is no {path}. Check the path; every host needs the file")
    return keras.saving.load_model(path, compile=False)


def gives_logits(model: Model, shape: Shape) -> bool:
    activation = getattr(model.layers[-1], "activation", None)
    if activation is keras.activations.softmax:
        return False
    scores = np.asarray(model(np.full((1, *shape), 0.5, np.float32), training=False), np.float32)
    return not (scores.min() >= 0 and abs(scores.sum() - 1) < 1e-3)


def least_memory(model: Model, shape: Shape, batch_size: int) -> int:
    """Bytes that one worker's training step needs at the least."""
    elements = 2.0 * math.prod(shape)
    for layer in model.layers:
        for output in keras.tree.flatten(getattr(layer, "output", [])):
            elements += _KEPT_ACTIVATIONS * math.prod(side or 1 for side in output.shape[1:])
    return int(4 * (batch_size * elements + model.count_params()))
