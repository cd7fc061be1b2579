"""Synthetic samples, and the example batch that a user's function may return."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.errors import BadInput
from model_bench.catalog import USUAL_SEQUENCE_LENGTH
from model_bench.datasets import Shape
from model_bench.settings import Settings

RETURN_A_BATCH = "Give a module:function that returns the model, an example batch and a loss"


class Field(NamedTuple):
    """One input or label of one sample: whole numbers in `values`, or else fractions below 1."""

    shape: Shape
    values: range | None = None


def draw(fields: Sequence[Field], seed: int, samples: range) -> list[Array]:
    """An array for each field. A sample is the same whichever worker draws it."""
    randoms = [np.random.default_rng([seed, sample]) for sample in samples]
    return [
        np.stack(
            [
                random.random(shape, np.float32)
                if values is None
                else random.integers(values.start, values.stop, shape)
                for random in randoms
            ]
        )
        for shape, values in fields
    ]


class Returned(NamedTuple):
    model: Any
    inputs: Any = None
    targets: Any = None
    loss: Callable[..., Any] | None = None
    sequence_length: int | None = None  # that the function was given


def call_function(name: str, function: Any, sequence_length: int | None) -> Returned:
    """It returns a model; or that and a batch; or those and a loss."""
    is_plain = inspect.isfunction(function) or inspect.isclass(function)
    length = inspect.signature(function).parameters.get("sequence_length") if is_plain else None
    given = None
    if length:
        usual = length.default if isinstance(length.default, int) else USUAL_SEQUENCE_LENGTH
        given = sequence_length or usual
    result = function(sequence_length=given) if given else function()
    if not isinstance(result, tuple):
        return Returned(result)
    parts: list[Any] = [*result, None, None, None]
    model, batch, loss = parts[:3]
    is_a_list = isinstance(batch, tuple | list)
    if len(result) > 3 or (is_a_list and len(batch) != 2) or not (loss is None or callable(loss)):
        raise BadInput(
            f"cannot tell what {name} returns. Return the model, then if you like a batch, as "
            "(inputs, targets), a dict or one tensor, and then a loss function"
        )
    inputs, targets = batch if is_a_list else (batch, None)
    inputs = dict(inputs) if isinstance(inputs, Mapping) else inputs
    return Returned(model, inputs, targets, loss, given)


def tokens_in(returned: Returned, inputs: Sequence[tuple[Sequence[int], bool]]) -> int | None:
    """From each input's shape and whether it is of integers; None if in doubt."""
    if any(returned.sequence_length in shape[1:] for shape, _ in inputs):
        return returned.sequence_length
    if isinstance(returned.inputs, dict) and np.ndim(returned.inputs.get("input_ids", 0)) == 2:
        return int(np.shape(returned.inputs["input_ids"])[1])
    widths = [shape[1] if is_whole and len(shape) == 2 else None for shape, is_whole in inputs]
    return widths[0] if len(set(filter(None, widths))) == 1 else None


def count_samples(name: str, shapes: Sequence[Sequence[int]]) -> int:
    """Of an example batch whose tensors have these shapes."""
    counts = sorted({shape[0] for shape in shapes if shape})
    if len(counts) != 1 or not counts[0]:
        raise BadInput(
            f"the example batch of {name} has tensors of {counts or 'no'} samples. Put the same "
            "samples along the first axis of each"
        )
    return counts[0]


def sequence_length_for(name: str, asked: int | None, usual: int, longest: int | None) -> int:
    if asked and longest and asked > longest:
        raise BadInput(
            f"{name} takes at most {longest} tokens, not {asked}. Lower --sequence-length"
        )
    return asked or min(usual, longest or usual)


def refuse_unmet_flags(
    name: str, settings: Settings, shape: Shape, sequence_length: int | None, reads_data: bool
) -> None:
    """A flag that the model's input ignored would pass for one that was measured."""
    takes = f"{sequence_length} tokens" if sequence_length else f"inputs of {shape}"
    if settings.sequence_length not in (None, sequence_length):
        raise BadInput(f"{name} takes {takes}. Drop --sequence-length")
    if settings.image_size and (len(shape) != 3 or shape[:2] != (settings.image_size,) * 2):
        raise BadInput(f"{name} takes {takes}. Drop --image-size")
    if settings.data_dir and not reads_data:
        raise BadInput(
            f"--data-dir is for a classifier of one image or row, with no example batch or loss, "
            f"which {name} is not. Drop it"
        )


def check_classes(name: str, outputs: int, classes: int | None) -> None:
    if classes and outputs < classes:
        raise BadInput(f"{name} has {outputs} outputs for {classes} classes. Widen its last layer")
