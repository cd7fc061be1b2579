"""One step on a few samples, before any is timed, to learn what the model does."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from model_bench.torch.models import refusing
from model_bench.torch.tasks import Task, Tensor, call, first_weight

_FEW = 2  # batch normalization needs more than one


@dataclass(frozen=True)
class Rehearsal:
    gradient_order: list[str]  # the weights that get a gradient, in the order that they do
    called: set[str]  # the modules that run
    activation_bytes: int  # that a step keeps for its backward pass
    own_hooks: list[tuple[dict[int, Any], list[int]]]  # each table of hooks, and the model's keys


def rehearse(name: str, task: Task, batch_size: int, in_bf16: bool) -> Rehearsal:
    model, order, called = task.model, list[str](), set[str]()
    buffers = {key: buffer.clone() for key, buffer in model.named_buffers()}
    own_hooks = [(table, [*table]) for table in _tables_of_hooks(model) if table]
    hooks = [
        weight.register_post_accumulate_grad_hook(partial(lambda key, _: order.append(key), key))
        for key, weight in model.named_parameters()
        if weight.requires_grad
    ]
    hooks += [
        module.register_forward_pre_hook(partial(lambda key, *_: called.add(key), key))
        for key, module in model.named_modules()
        if not isinstance(module, torch.jit.ScriptModule)
    ]
    few = min(_FEW, batch_size)
    remedy = f"Check its batch and its loss, and that it takes a batch of {few} too"
    with refusing(f"{name} cannot train", remedy):
        loss, kept = _forward(task, few, in_bf16)
        loss.backward()
        if batch_size > few:  # by the difference, as some of what is kept does not grow
            kept += (_forward(task, few + 1, in_bf16)[1] - kept) * (batch_size - few)
    for hook in hooks:
        hook.remove()
    model.zero_grad()
    for key, buffer in model.named_buffers():
        if key in buffers and buffer.shape == buffers[key].shape:
            buffer.copy_(buffers[key])
    return Rehearsal(list(dict.fromkeys(order)), called, kept, own_hooks)


def _tables_of_hooks(model: Any) -> Iterator[dict[int, Any]]:
    for module in model.modules():
        yield from (module._forward_pre_hooks, module._forward_hooks)
        yield from (module._backward_pre_hooks, module._backward_hooks)
    for weight in model.parameters():
        yield from (weight._backward_hooks, weight._post_accumulate_grad_hooks)


def _forward(task: Task, samples: int, in_bf16: bool) -> tuple[Tensor, int]:
    """The loss, and the bytes that its graph holds beside the weights."""
    weight, kept = first_weight(task.model), dict[int, int]()

    def count(tensor: Tensor) -> Any:
        if tensor.layout is torch.strided:
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    batch = task.samples(range(samples)).on(weight.device, weight.dtype)
    with (
        torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor),
        torch.autocast(weight.device.type, torch.bfloat16, enabled=in_bf16),
    ):
        loss = task.loss(call(task.model, batch.inputs), batch)
    for weight in task.model.parameters():
        kept.pop(weight.untyped_storage().data_ptr(), None)
    return loss, sum(kept.values())
