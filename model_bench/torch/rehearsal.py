"""One step on a few samples, before any is timed, to learn what the model does."""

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


def rehearse(name: str, task: Task, batch_size: int, in_bf16: bool) -> Rehearsal:
    model, order, called = task.model, list[str](), set[str]()
    buffers = {key: buffer.clone() for key, buffer in model.named_buffers()}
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
    with refusing(f"{name} cannot train", "Check its batch and its loss, and --batch-size"):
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
    return Rehearsal(list(dict.fromkeys(order)), called, kept)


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
