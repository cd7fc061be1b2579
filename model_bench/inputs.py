"""A model's inputs in either framework: random samples, or the batch that a function returns."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.errors import BadInput
from allreduce_bench.units import counted
from model_bench.catalog import DEFAULT_SEQUENCE_LENGTH
from model_bench.datasets import Shape
from model_bench.settings import Settings


class ArraySpec(NamedTuple):
    """One input or label of one sample: integers in `values`, or else floats from 0 to 1."""

    shape: Shape
    values: range | None = None

    def draw(self, random: np.random.Generator) -> Array:
        if self.values is None:
            return random.random(self.shape, np.float32)
        return random.integers(self.values.start, self.values.stop, self.shape)


def random_samples(specs: Sequence[ArraySpec], seed: int, samples: range) -> list[Array]:
    """Return an array for each spec. A sample depends only on the seed and its number."""
    randoms = [np.random.default_rng([seed, sample]) for sample in samples]
    return [np.stack([spec.draw(random) for random in randoms]) for spec in specs]


class BuiltModel(NamedTuple):
    """A model, with the example batch and the loss if the user's function returned them."""

    model: Any
    inputs: object = None
    targets: object = None
    loss: Callable[..., Any] | None = None
    sequence_length: int | None = None  # the value that was passed to the function


def call_model_function(name: str, function: Any, sequence_length: int | None) -> BuiltModel:
    """Call a user's function, which returns a model, optionally with a batch and then a loss."""
    has_signature = inspect.isfunction(function) or inspect.isclass(function)
    given = None
    if has_signature and (length := inspect.signature(function).parameters.get("sequence_length")):
        default = length.default if isinstance(length.default, int) else DEFAULT_SEQUENCE_LENGTH
        given = sequence_length or default
    result = function(sequence_length=given) if given else function()
    if not isinstance(result, tuple):
        return BuiltModel(result)
    model, batch, loss = (*result, None, None, None)[:3]
    pair = batch if isinstance(batch, tuple | list) else (batch, None)
    if len(result) > 3 or len(pair) != 2 or not (loss is None or callable(loss)):
        raise BadInput(
            f"cannot tell what {name} returns. Return the model, then optionally a batch, as "
            "(inputs, targets), a dict or one tensor, and then a loss function"
        )
    inputs, targets = pair
    inputs = dict(inputs) if isinstance(inputs, Mapping) else inputs
    return BuiltModel(model, inputs, targets, loss, given)


def count_tokens(built: BuiltModel, inputs: Sequence[tuple[Sequence[int], bool]]) -> int | None:
    """Return the tokens per sample, or None if unclear. Each input is (shape, is_integer)."""
    if any(built.sequence_length in shape[1:] for shape, _ in inputs):
        return built.sequence_length
    if isinstance(built.inputs, dict) and np.ndim(built.inputs.get("input_ids", 0)) == 2:
        return int(np.shape(built.inputs["input_ids"])[1])
    widths = [shape[1] if is_integer and len(shape) == 2 else None for shape, is_integer in inputs]
    return widths[0] if len(set(filter(None, widths))) == 1 else None


def example_size(name: str, shapes: Sequence[Sequence[int]]) -> int:
    """Return the number of samples in an example batch whose tensors have these shapes."""
    counts = sorted({shape[0] for shape in shapes if shape})
    if len(counts) != 1 or not counts[0]:
        raise BadInput(
            f"the example batch of {name} has tensors of {counts or 'no'} samples. Put the same "
            "samples along the first axis of each"
        )
    return counts[0]


def sequence_length_for(name: str, asked: int | None, default: int, maximum: int | None) -> int:
    """Return --sequence-length, or else the default, within the maximum that the model takes."""
    if asked and maximum and asked > maximum:
        raise BadInput(
            f"{name} takes at most {maximum} tokens, not {asked}. Lower --sequence-length"
        )
    return asked or min(default, maximum or default)


def refuse_ignored_flags(
    name: str, settings: Settings, shape: Shape, sequence_length: int | None, reads_data: bool
) -> None:
    """Refuse flags that this model would ignore, as the results would seem to reflect them."""
    takes = f"{sequence_length} tokens" if sequence_length else f"inputs of {shape}"
    if settings.sequence_length not in (None, sequence_length):
        raise BadInput(f"{name} takes {takes}. Drop --sequence-length")
    if settings.image_size and (len(shape) != 3 or shape[:2] != (settings.image_size,) * 2):
        raise BadInput(f"{name} takes {takes}. Drop --image-size")
    if settings.data_dir and not reads_data:
        raise BadInput(
            "--data-dir is for a classifier of one image or row that brings no example batch or "
            f"loss, and {name} is not one. Drop --data-dir"
        )


def check_classes(name: str, outputs: int, classes: int | None) -> None:
    """Refuse a model that has fewer outputs than the data has classes."""
    if classes and outputs < classes:
        found = counted(outputs, "output")
        raise BadInput(f"{name} has {found} for {classes} classes. Widen its last layer")
