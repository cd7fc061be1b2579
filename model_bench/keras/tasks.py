"""A Keras model together with its inputs and its loss."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.errors import BadInput
from model_bench.catalog import DEFAULT_SEQUENCE_LENGTH, IMAGENET_SIZE
from model_bench.datasets import Shape
from model_bench.inputs import ArraySpec, BuiltModel, count_tokens, example_size, random_samples
from model_bench.keras.runtime import Tensor, keras, tf
from model_bench.settings import Settings

Model = Any

# At its peak, training keeps at least this fraction of all layers' outputs.
_KEPT_ACTIVATIONS = 0.4
_PRECISIONS = {"bfloat16": "bf16", "float16": "fp16"}


@dataclass(frozen=True)
class Task:
    model: Model
    shape: Shape  # of one sample of the first input, or of its tokens
    sequence_length: int | None
    samples: Callable[[range], tuple[Tensor, Tensor]]  # sample numbers -> inputs and labels
    losses: Callable[[Tensor, Tensor], Tensor]  # labels and outputs -> each sample's loss
    classes: int | None = None  # set only for a plain classifier, which real data needs

    @property
    def precision(self) -> str:
        """The layers' own precision, which a saved model or a user's function may have set."""
        dtypes = {layer.compute_dtype for layer in self.model.layers or [self.model]}
        return next((name for dtype, name in _PRECISIONS.items() if dtype in dtypes), "fp32")

    def min_memory_bytes(self, batch_size: int) -> int:
        """Return a lower bound on the memory of one worker's training step."""
        elements = 2.0 * math.prod(self.shape)
        for layer in self.model.layers:
            for output in keras.tree.flatten(getattr(layer, "output", [])):
                elements += _KEPT_ACTIVATIONS * math.prod(side or 1 for side in output.shape[1:])
        itemsize = 4 if self.precision == "fp32" else 2
        return int(itemsize * batch_size * elements + 4 * self.model.count_params())


def synthetic_task(name: str, built: BuiltModel, settings: Settings) -> Task:
    """Return a task with random inputs of the model's shapes, and a random class per output."""
    model = built.model
    if not getattr(model, "inputs", None):
        raise BadInput(
            f"{name} does not state its inputs. Start it with keras.Input, or give a "
            "module:function that returns the model, an example batch and a loss"
        )
    specs = [_input_spec(model, tensor, settings) for tensor in model.inputs]
    structure = model.inputs[0] if isinstance(model, keras.Sequential) else model.input

    def as_inputs(arrays: list[Array]) -> Tensor:
        cast = [array.astype(t.dtype) for array, t in zip(arrays, model.inputs, strict=True)]
        if len(cast) == 1 and not isinstance(structure, dict):
            return cast[0]
        return keras.tree.pack_sequence_as(structure, cast)

    outputs = model(as_inputs(random_samples(specs, 0, range(1))), training=False)
    scores = keras.tree.flatten(outputs)
    labels = [ArraySpec(tuple(one.shape[1:-1]), range(one.shape[-1])) for one in scores]

    def samples(numbers: range) -> tuple[Tensor, Tensor]:
        arrays = random_samples(specs + labels, settings.seed or 0, numbers)
        classes = [array.astype(np.int32) for array in arrays[len(specs) :]]
        return as_inputs(arrays[: len(specs)]), keras.tree.pack_sequence_as(outputs, classes)

    asked = built._replace(sequence_length=built.sequence_length or settings.sequence_length)
    rows_of_integers = [spec for spec in specs if spec.values and len(spec.shape) == 1]
    tokens = count_tokens(asked, [((1, *spec.shape), True) for spec in rows_of_integers])
    is_classifier = len(specs) == len(scores) == 1 and not (labels[0].shape or tokens or built.loss)
    return Task(
        model,
        (tokens,) if tokens else specs[0].shape,
        tokens,
        samples,
        _loss_function(built, scores),
        scores[0].shape[-1] if is_classifier else None,
    )


def example_task(name: str, built: BuiltModel) -> Task:
    """Return a task that repeats or cuts the user's example batch to the batch size."""
    model, tree = built.model, keras.tree
    inputs = tree.map_structure(np.asarray, built.inputs)
    labels = inputs if built.targets is None else tree.map_structure(np.asarray, built.targets)
    if built.targets is None and not built.loss:
        raise BadInput(f"{name} returns neither targets nor a loss. Add either")
    count = example_size(name, [array.shape for array in tree.flatten((inputs, labels))])

    def samples(numbers: range) -> Tensor:
        rows = np.array(numbers) % count
        return tree.map_structure(lambda array: array[rows], (inputs, labels))

    arrays = tree.flatten([*inputs.values()] if isinstance(inputs, dict) else inputs)
    tokens = count_tokens(built, [(array.shape, array.dtype.kind in "iu") for array in arrays])
    first, first_labels = samples(range(1))
    outputs = model(first, training=False)
    losses = _loss_function(built, tree.flatten(outputs))
    losses(first_labels, outputs)  # so that a loss that does not fit fails now
    return Task(model, (tokens,) if tokens else arrays[0].shape[1:], tokens, samples, losses)


def _input_spec(model: Model, tensor: Tensor, settings: Settings) -> ArraySpec:
    """Infer the shape and the range of values of one input of the model."""
    readers = [
        layer
        for layer in model.layers
        if any(found is tensor for found in keras.tree.flatten(getattr(layer, "input", [])))
    ]
    if isinstance(model, keras.Sequential):
        readers = model.layers[:1]
    vocab_sizes = [w.shape[0] for layer in readers for w in layer.weights if w.name == "embeddings"]
    sides = tensor.shape[1:]
    if tensor.dtype.startswith(("float", "bfloat")) and not (vocab_sizes and len(sides) == 1):
        is_a_sequence = len(sides) < 3 and len(model.inputs) > 1
        default_side = DEFAULT_SEQUENCE_LENGTH if is_a_sequence else IMAGENET_SIZE
        asked = settings.sequence_length if is_a_sequence else settings.image_size
        return ArraySpec(tuple(side or asked or default_side for side in sides))
    if len(sides) == 3:  # pixels
        size = settings.image_size or IMAGENET_SIZE
        return ArraySpec(tuple(side or size for side in sides), range(128))
    shape = tuple(side or settings.sequence_length or DEFAULT_SEQUENCE_LENGTH for side in sides)
    # Integers that no embedding reads are assumed to be a mask.
    return ArraySpec(shape, range(min(vocab_sizes)) if vocab_sizes else range(1, 2))


def _loss_function(built: BuiltModel, scores: list[Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    """Return a per-sample loss: the user's, or else the sum of the outputs' cross-entropies."""
    if loss := built.loss:
        # A Loss object would also divide by the replicas, which the samples' weights do here.
        plain = loss.call if isinstance(loss, keras.losses.Loss) else loss
        return lambda labels, outputs: _mean_per_sample(plain(labels, _as_float32(outputs)))
    are_logits = [_are_logits(built.model, one) for one in scores]

    def losses(labels: Tensor, outputs: Tensor) -> Tensor:
        entropy, flatten = keras.losses.sparse_categorical_crossentropy, keras.tree.flatten
        each = zip(flatten(labels), flatten(_as_float32(outputs)), are_logits, strict=True)
        return sum(_mean_per_sample(entropy(y, x, from_logits=logits)) for y, x, logits in each)

    return losses


def _as_float32(outputs: Tensor) -> Tensor:
    return keras.tree.map_structure(lambda output: tf.cast(output, tf.float32), outputs)


def _mean_per_sample(losses: Tensor) -> Tensor:
    """Average over all axes but the first. A scalar is left to stand for every sample."""
    axes = list(range(1, len(losses.shape)))
    return tf.reduce_mean(losses, axes) if axes else losses


def _are_logits(model: Model, scores: Tensor) -> bool:
    """Return whether the model's outputs are logits, as opposed to probabilities."""
    activation = getattr(model.layers[-1], "activation", None) if model.layers else None
    values = np.asarray(scores, np.float32)
    if activation is keras.activations.softmax and values.min() >= 0:
        return False
    return not (values.min() >= 0 and np.allclose(values.sum(axis=-1), 1, atol=1e-2))
