"""A PyTorch model together with its inputs and its loss."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

from allreduce_bench.errors import BadInput
from model_bench.datasets import Shape
from model_bench.inputs import ArraySpec, BuiltModel, count_tokens, example_size, random_samples

InputSpecs = Sequence[ArraySpec] | Mapping[str, ArraySpec]  # positional or keyword arguments


class Batch(NamedTuple):
    inputs: object  # a tensor, a tuple of arguments, or a dict of them
    targets: Any  # a tensor, or a list or dict of them
    weights: Tensor | None = None  # if given, the loss is the weighted sum of the samples' losses

    def to(self, device: torch.device, dtype: torch.dtype) -> "Batch":
        """Return the batch on `device`, with its floating-point inputs in the model's `dtype`."""
        inputs = tree_map_only(
            Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, self.inputs
        )
        parts = (inputs, self.targets, self.weights)
        return Batch(*tree_map_only(Tensor, lambda x: x.to(device, non_blocking=True), parts))


@dataclass(frozen=True)
class Task:
    model: nn.Module
    shape: Shape  # of one sample of the first input, or of its tokens; channels come last
    sequence_length: int | None
    samples: Callable[[range], Batch]  # sample numbers -> their batch
    loss: Callable[[object, Batch], Tensor]  # outputs and batch -> the mean loss
    classes: int | None = None  # set only for a plain classifier, which real data needs


def call_model(model: nn.Module, inputs: object) -> object:
    if isinstance(inputs, Mapping):
        return model(**inputs)
    return model(*inputs) if isinstance(inputs, tuple | list) else model(inputs)


def first_trainable_weight(model: nn.Module) -> Tensor:
    """Return the weight whose dtype and device stand for the whole model's."""
    return next(weight for weight in model.parameters() if weight.requires_grad)


def synthetic_task(built: BuiltModel, specs: InputSpecs, seed: int) -> Task:
    """Return a task with random inputs, and a random class for each output."""
    model, loss = built.model, built.loss
    in_order = list(specs.values() if isinstance(specs, Mapping) else specs)

    def batch_of(numbers: range, labels: list[ArraySpec]) -> Batch:
        tensors = [*map(torch.from_numpy, random_samples(in_order + labels, seed, numbers))]
        given, classes = tensors[: len(in_order)], tensors[len(in_order) :]
        inputs = dict(zip(specs, given, strict=True)) if isinstance(specs, Mapping) else given
        return Batch(inputs, classes[0] if len(classes) == 1 else classes)

    weight = first_trainable_weight(model)
    with torch.no_grad():
        one = batch_of(range(1), []).to(weight.device, weight.dtype)
        scores = find_logits(call_model(model.eval(), one.inputs))
    labels = [ArraySpec(tuple(one.shape[1:-1]), range(one.shape[-1])) for one in scores]
    if any(one.ndim < 2 or one.shape[-1] < 2 for one in scores) and not loss:
        raise ValueError("its output is not a score for each of several classes")
    tokens = next((spec.shape[0] for spec in in_order if spec.values), None)
    is_classifier = len(in_order) == len(labels) == 1 and not (labels[0].shape or tokens or loss)
    return Task(
        model.train(),
        _channels_last(in_order[0].shape),
        tokens,
        lambda numbers: batch_of(numbers, labels),
        _user_loss(loss) if loss else _cross_entropy,
        scores[0].shape[-1] if is_classifier else None,
    )


def example_task(name: str, built: BuiltModel) -> Task:
    """Return a task that repeats or cuts the user's example batch to the batch size."""
    example = (built.inputs, built.targets)
    tensors = [leaf for leaf in tree_leaves(example) if isinstance(leaf, Tensor)]
    inputs = [leaf for leaf in tree_leaves(built.inputs) if isinstance(leaf, Tensor)]
    if not inputs:
        raise BadInput(f"the example batch of {name} holds no torch tensors. Convert it")
    count = example_size(name, [tensor.shape for tensor in tensors])

    def samples(numbers: range) -> Batch:
        rows = torch.tensor(numbers) % count
        return Batch(*tree_map_only(Tensor, lambda x: x.detach()[rows] if x.ndim else x, example))

    if any(map(nn.parameter.is_lazy, built.model.parameters())):
        with torch.no_grad():
            call_model(built.model.eval(), built.inputs)
    tokens = count_tokens(built, [(x.shape, x.dtype in (torch.int32, torch.int64)) for x in inputs])
    loss = _models_own_loss if built.targets is None else _cross_entropy
    return Task(
        built.model.train(),
        (tokens,) if tokens else _channels_last(tuple(inputs[0].shape[1:])),
        tokens,
        samples,
        _user_loss(built.loss) if built.loss else loss,
    )


def find_logits(outputs: object) -> list[Tensor]:
    """Return the outputs named `...logits`, as in transformers, or else the first output."""
    if isinstance(outputs, Mapping) and (named := [k for k in outputs if k.endswith("logits")]):
        return [_classes_last(outputs[k]) for k in named if isinstance(outputs[k], Tensor)]
    return [_classes_last(next(x for x in tree_leaves(outputs) if isinstance(x, Tensor)))]


def _classes_last(scores: Tensor) -> Tensor:
    """Move the class axis of per-pixel scores to the end, where per-token scores have it."""
    return scores.movedim(1, -1) if scores.ndim > 3 else scores


def _channels_last(shape: Shape) -> Shape:
    return (*shape[1:], shape[0]) if len(shape) == 3 else shape


def _cross_entropy(outputs: object, batch: Batch) -> Tensor:
    scores = find_logits(outputs)
    if batch.weights is not None:
        each = functional.cross_entropy(scores[0].float(), batch.targets, reduction="none")
        return each @ batch.weights
    losses = []
    for logits, target in zip(scores, tree_leaves(batch.targets), strict=True):
        is_soft = target.is_floating_point()  # a probability for each class
        flat = _classes_last(target).flatten(0, -2) if is_soft else target.flatten()
        losses.append(functional.cross_entropy(logits.flatten(0, -2).float(), flat))
    return sum(losses[1:], losses[0])


def _user_loss(loss: Callable[..., Tensor]) -> Callable[[object, Batch], Tensor]:
    """Adapt a user's loss of (outputs, targets). Without targets, it gets the inputs."""
    return lambda outputs, batch: loss(
        outputs, batch.inputs if batch.targets is None else batch.targets
    ).mean()


def _models_own_loss(outputs: object, batch: Batch) -> Tensor:
    """Return the scalar loss among the model's outputs."""
    found = tree_leaves(outputs.get("loss") if isinstance(outputs, Mapping) else outputs)
    loss = next((x for x in found if isinstance(x, Tensor) and not x.ndim), None)
    if loss is None:
        raise ValueError("its batch has no targets, and it gives no loss of its own")
    return loss
