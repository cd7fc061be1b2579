"""A model with what it is fed, and how it is scored."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from allreduce_bench.errors import BadInput
from model_bench.catalog import IMAGENET_SIZE, USUAL_SEQUENCE_LENGTH
from model_bench.datasets import Shape
from model_bench.examples import RETURN_A_BATCH, Field, Returned, count_samples, draw, tokens_in
from model_bench.keras.framework import Tensor, keras, tf
from model_bench.settings import Settings

Model = Any

# The fraction of all layers' outputs that training keeps at its peak, at the least.
_KEPT_ACTIVATIONS = 0.4
_PRECISIONS = {"bfloat16": "bf16", "float16": "fp16"}


@dataclass(frozen=True)
class Task:
    model: Model
    shape: Shape  # of one sample of the first input, or of the tokens
    sequence_length: int | None
    samples: Callable[[range], tuple[Any, Any]]  # the inputs and labels of those with these numbers
    losses: Callable[[Any, Any], Tensor]  # from labels and outputs, each sample's
    classes: int | None = None  # if it gives one input a score per class, as real data needs

    @property
    def precision(self) -> str:
        """The layers' own, which a saved model or a function may have set."""
        dtypes = {layer.compute_dtype for layer in self.model.layers or [self.model]}
        return next((name for dtype, name in _PRECISIONS.items() if dtype in dtypes), "fp32")

    def least_memory(self, batch_size: int) -> int:
        """Bytes that one worker's training step needs at the least."""
        elements = 2.0 * math.prod(self.shape)
        for layer in self.model.layers:
            for output in keras.tree.flatten(getattr(layer, "output", [])):
                elements += _KEPT_ACTIVATIONS * math.prod(side or 1 for side in output.shape[1:])
        itemsize = 4 if self.precision == "fp32" else 2
        return int(itemsize * batch_size * elements + 4 * self.model.count_params())


def synthetic_task(name: str, returned: Returned, settings: Settings) -> Task:
    """Random inputs of the shapes that the model states, and a random class for each output."""
    model = returned.model
    if not getattr(model, "inputs", None):
        raise BadInput(
            f"{name} does not state its inputs. Start it with keras.Input, or: {RETURN_A_BATCH}"
        )
    fields = [_field(model, tensor, settings) for tensor in model.inputs]
    nest = model.inputs[0] if isinstance(model, keras.Sequential) else model.input

    def as_inputs(arrays: list[Any]) -> Any:
        cast = [array.astype(t.dtype) for array, t in zip(arrays, model.inputs, strict=True)]
        if len(cast) == 1 and not isinstance(nest, dict):
            return cast[0]
        return keras.tree.pack_sequence_as(nest, cast)

    outputs = model(as_inputs(draw(fields, 0, range(1))), training=False)
    scores = keras.tree.flatten(outputs)
    labels = [Field(tuple(one.shape[1:-1]), range(one.shape[-1])) for one in scores]

    def samples(numbers: range) -> tuple[Any, Any]:
        arrays = draw(fields + labels, settings.seed or 0, numbers)
        classes = [array.astype(np.int32) for array in arrays[len(fields) :]]
        return as_inputs(arrays[: len(fields)]), keras.tree.pack_sequence_as(outputs, classes)

    asked = returned._replace(sequence_length=returned.sequence_length or settings.sequence_length)
    rows_of_integers = [field for field in fields if field.values and len(field.shape) == 1]
    tokens = tokens_in(asked, [((1, *field.shape), True) for field in rows_of_integers])
    is_plain = len(fields) == len(scores) == 1 and not (labels[0].shape or tokens or returned.loss)
    return Task(
        model,
        (tokens,) if tokens else fields[0].shape,
        tokens,
        samples,
        _losses(returned, scores),
        scores[0].shape[-1] if is_plain else None,
    )


def example_task(name: str, returned: Returned) -> Task:
    """The user's batch, repeated or cut to the batch size."""
    model, tree = returned.model, keras.tree
    inputs = tree.map_structure(np.asarray, returned.inputs)
    labels = (
        inputs if returned.targets is None else tree.map_structure(np.asarray, returned.targets)
    )
    if returned.targets is None and not returned.loss:
        raise BadInput(f"{name} returns neither targets nor a loss. Add either")
    count = count_samples(name, [array.shape for array in tree.flatten((inputs, labels))])

    def samples(numbers: range) -> tuple[Any, Any]:
        rows = np.array(numbers) % count
        chosen: tuple[Any, Any] = tree.map_structure(lambda array: array[rows], (inputs, labels))
        return chosen

    arrays = tree.flatten([*inputs.values()] if isinstance(inputs, dict) else inputs)
    tokens = tokens_in(returned, [(array.shape, array.dtype.kind in "iu") for array in arrays])
    first, first_labels = samples(range(1))
    outputs = model(first, training=False)
    losses = _losses(returned, tree.flatten(outputs))
    losses(first_labels, outputs)  # so that a loss that does not fit fails now
    return Task(model, (tokens,) if tokens else arrays[0].shape[1:], tokens, samples, losses)


def _field(model: Model, tensor: Tensor, settings: Settings) -> Field:
    readers = [
        layer
        for layer in model.layers
        if any(found is tensor for found in keras.tree.flatten(getattr(layer, "input", [])))
    ]
    if isinstance(model, keras.Sequential):
        readers = model.layers[:1]
    tables = [w.shape[0] for layer in readers for w in layer.weights if w.name == "embeddings"]
    sides = tensor.shape[1:]
    if tensor.dtype.startswith(("float", "bfloat")) and not (tables and len(sides) == 1):
        is_a_sequence = len(sides) < 3 and len(model.inputs) > 1
        open_side = USUAL_SEQUENCE_LENGTH if is_a_sequence else IMAGENET_SIZE
        asked = settings.sequence_length if is_a_sequence else settings.image_size
        return Field(tuple(side or asked or open_side for side in sides))
    if len(sides) == 3:  # pixels
        return Field(
            tuple(side or settings.image_size or IMAGENET_SIZE for side in sides), range(128)
        )
    shape = tuple(side or settings.sequence_length or USUAL_SEQUENCE_LENGTH for side in sides)
    # Whole numbers that no embedding reads are taken for a mask.
    return Field(shape, range(min(tables)) if tables else range(1, 2))


def _losses(returned: Returned, scores: list[Tensor]) -> Callable[[Any, Any], Tensor]:
    if loss := returned.loss:
        # A Loss object would also divide by the replicas, which the samples' weights do here.
        plain = loss.call if isinstance(loss, keras.losses.Loss) else loss
        return lambda labels, outputs: _per_sample(plain(labels, _as_float32(outputs)))
    entropies = [
        partial(
            keras.losses.sparse_categorical_crossentropy,
            from_logits=_are_logits(returned.model, one),
        )
        for one in scores
    ]

    def losses(labels: Any, outputs: Any) -> Tensor:
        each = zip(entropies, *map(keras.tree.flatten, (labels, _as_float32(outputs))), strict=True)
        return sum(_per_sample(entropy(right, found)) for entropy, right, found in each)

    return losses


def _as_float32(outputs: Any) -> Any:
    return keras.tree.map_structure(lambda output: tf.cast(output, tf.float32), outputs)


def _per_sample(losses: Tensor) -> Tensor:
    """A single number is left to stand for each."""
    axes = list(range(1, len(losses.shape)))
    return tf.reduce_mean(losses, axes) if axes else losses


def _are_logits(model: Model, scores: Tensor) -> bool:
    activation = getattr(model.layers[-1], "activation", None) if model.layers else None
    values = np.asarray(scores, np.float32)
    if activation is keras.activations.softmax and values.min() >= 0:
        return False
    return not (values.min() >= 0 and np.allclose(values.sum(axis=-1), 1, atol=1e-2))
