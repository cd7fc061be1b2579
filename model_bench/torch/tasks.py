"""A model with what it is fed, and how it is scored."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

from allreduce_bench.errors import BadInput
from model_bench.datasets import Shape
from model_bench.examples import Field, Returned, count_samples, draw, tokens_in

Tensor = Any
Fields = Sequence[Field] | Mapping[str, Field]  # a model's arguments, in order or by name


class Batch(NamedTuple):
    inputs: Any  # a tensor, a tuple of arguments, or a dict of them
    targets: Any
    weights: Tensor = None  # if there are any, the loss is the sum of each sample's times its own

    def on(self, place: Any, dtype: Any) -> "Batch":
        """`dtype` is the model's, which its inputs need."""
        inputs = tree_map_only(
            torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, self.inputs
        )
        parts = (inputs, self.targets, self.weights)
        return Batch(*tree_map_only(torch.Tensor, lambda x: x.to(place, non_blocking=True), parts))


@dataclass(frozen=True)
class Task:
    model: Any
    shape: Shape  # of one sample of the first input, or of the tokens; an image's has channels last
    sequence_length: int | None
    samples: Callable[[range], Batch]  # those with these numbers
    loss: Callable[[Any, Batch], Tensor]  # from the outputs, the mean over samples
    classes: int | None = None  # if it gives one input a score per class, as real data needs


def call(model: Any, inputs: Any) -> Any:
    if isinstance(inputs, Mapping):
        return model(**inputs)
    return model(*inputs) if isinstance(inputs, tuple | list) else model(inputs)


def first_weight(model: Any) -> Tensor:
    """Its dtype and device are taken for the model's."""
    return next(weight for weight in model.parameters() if weight.requires_grad)


def synthetic_task(model: Any, fields: Fields, seed: int, loss: Any = None) -> Task:
    """Random inputs, and a random class for each output."""
    listed = list(fields.values() if isinstance(fields, Mapping) else fields)

    def batch_of(numbers: range, labels: list[Field]) -> Batch:
        tensors = [torch.from_numpy(array) for array in draw(listed + labels, seed, numbers)]
        given, classes = tensors[: len(listed)], tensors[len(listed) :]
        inputs = dict(zip(fields, given, strict=True)) if isinstance(fields, Mapping) else given
        return Batch(inputs, classes[0] if len(classes) == 1 else classes)

    weight = first_weight(model)
    with torch.no_grad():
        one = batch_of(range(1), []).on(weight.device, weight.dtype)
        scores = scores_in(call(model.eval(), one.inputs))
    labels = [Field(tuple(one.shape[1:-1]), range(one.shape[-1])) for one in scores]
    if any(one.ndim < 2 or one.shape[-1] < 2 for one in scores) and not loss:
        raise ValueError("its output is not a score for each of several classes")
    tokens = next((field.shape[0] for field in listed if field.values), None)
    is_plain = len(listed) == len(labels) == 1 and not (labels[0].shape or tokens or loss)
    return Task(
        model.train(),
        _as_shown(listed[0].shape),
        tokens,
        lambda numbers: batch_of(numbers, labels),
        _with_targets(loss) if loss else _cross_entropy,
        scores[0].shape[-1] if is_plain else None,
    )


def example_task(name: str, returned: Returned) -> Task:
    """The user's batch, repeated or cut to the batch size."""
    example = (returned.inputs, returned.targets)
    tensors = [leaf for leaf in tree_leaves(example) if isinstance(leaf, torch.Tensor)]
    inputs = [leaf for leaf in tree_leaves(returned.inputs) if isinstance(leaf, torch.Tensor)]
    if not inputs:
        raise BadInput(f"the example batch of {name} holds no torch tensors. Convert it")
    count = count_samples(name, [tensor.shape for tensor in tensors])

    def samples(numbers: range) -> Batch:
        rows = torch.tensor(numbers) % count
        return Batch(
            *tree_map_only(torch.Tensor, lambda x: x.detach()[rows] if x.ndim else x, example)
        )

    if any(map(torch.nn.parameter.is_lazy, returned.model.parameters())):
        with torch.no_grad():
            call(returned.model.eval(), returned.inputs)
    tokens = tokens_in(returned, [(x.shape, x.dtype in (torch.int32, torch.int64)) for x in inputs])
    loss = _own_loss if returned.targets is None else _cross_entropy
    return Task(
        returned.model.train(),
        (tokens,) if tokens else _as_shown(tuple(inputs[0].shape[1:])),
        tokens,
        samples,
        _with_targets(returned.loss) if returned.loss else loss,
    )


def scores_in(outputs: Any) -> list[Tensor]:
    """A transformers model names its logits, if it has a head. Else the first output counts."""
    if isinstance(outputs, Mapping) and (named := [k for k in outputs if k.endswith("logits")]):
        return [_classes_last(outputs[k]) for k in named if isinstance(outputs[k], torch.Tensor)]
    return [_classes_last(next(x for x in tree_leaves(outputs) if isinstance(x, torch.Tensor)))]


def _classes_last(scores: Tensor) -> Tensor:
    """A score for each token has them last already, and one for each pixel has them first."""
    return scores.movedim(1, -1) if scores.ndim > 3 else scores


def _as_shown(shape: Shape) -> Shape:
    return (*shape[1:], shape[0]) if len(shape) == 3 else shape


def _cross_entropy(outputs: Any, batch: Batch) -> Tensor:
    scores = scores_in(outputs)
    if batch.weights is not None:
        each = functional.cross_entropy(scores[0].float(), batch.targets, reduction="none")
        return each @ batch.weights
    losses = [
        functional.cross_entropy(
            found.flatten(0, -2).float(),
            _classes_last(right).flatten(0, -2) if right.is_floating_point() else right.flatten(),
        )
        for found, right in zip(scores, tree_leaves(batch.targets), strict=True)
    ]
    return sum(losses[1:], losses[0])


def _with_targets(loss: Callable[[Any, Any], Tensor]) -> Callable[[Any, Batch], Tensor]:
    return lambda outputs, batch: loss(
        outputs, batch.inputs if batch.targets is None else batch.targets
    ).mean()


def _own_loss(outputs: Any, batch: Batch) -> Tensor:
    found = tree_leaves(outputs.get("loss") if isinstance(outputs, Mapping) else outputs)
    loss = next((x for x in found if isinstance(x, torch.Tensor) and not x.ndim), None)
    if loss is None:
        raise ValueError("its batch has no targets, and it gives no loss of its own")
    return loss
