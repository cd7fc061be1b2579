"""One step on a few samples, before any is timed, to learn what the model does."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from model_bench.torch.models import errors_as_bad_input
from model_bench.torch.tasks import Task, call_model, first_trainable_weight

HookTable = dict[int, Any]  # a hook by its key. Each kind of hook has another signature.
_MIN_SAMPLES = 2  # batch normalization needs more than one


@dataclass(frozen=True)
class DryRun:
    gradient_order: list[str]  # names of the weights, in the order that their gradients appear
    called: set[str]  # names of the modules that run
    activation_bytes: int  # what a full step saves for its backward pass
    model_hooks: list[tuple[HookTable, list[int]]]  # each table, with the keys of the model's hooks


def dry_run_step(name: str, task: Task, batch_size: int, in_bf16: bool) -> DryRun:
    """Run a forward and backward pass on a few samples, and leave the model unchanged."""
    model, order, called = task.model, list[str](), set[str]()
    buffers = {key: buffer.clone() for key, buffer in model.named_buffers()}
    model_hooks = [(table, [*table]) for table in _hook_tables(model) if table]
    hooks = [
        call_after_gradient(weight, partial(order.append, key))
        for key, weight in model.named_parameters()
        if weight.requires_grad
    ]
    hooks += [
        module.register_forward_pre_hook(partial(lambda key, *_: called.add(key), key))
        for key, module in model.named_modules()
        if not isinstance(module, torch.jit.ScriptModule)
    ]
    samples = min(_MIN_SAMPLES, batch_size)
    remedy = f"Check its batch and its loss, and that it takes a batch of {samples} too"
    with errors_as_bad_input(f"{name} cannot train", remedy):
        loss, saved = _forward(task, samples, in_bf16)
        torch.autograd.backward(loss)
        if batch_size > samples:  # Use the difference, as some saved tensors do not grow.
            saved += (_forward(task, samples + 1, in_bf16)[1] - saved) * (batch_size - samples)
    for hook in hooks:
        hook.remove()
    model.zero_grad()
    for key, buffer in model.named_buffers():
        if key in buffers and buffer.shape == buffers[key].shape:
            buffer.copy_(buffers[key])
    return DryRun(list(dict.fromkeys(order)), called, saved, model_hooks)


def call_after_gradient(weight: Tensor, callback: Callable[[], None]) -> RemovableHandle:
    register: Callable[..., RemovableHandle] = weight.register_post_accumulate_grad_hook
    return register(lambda _: callback())


def _hook_tables(model: nn.Module) -> Iterator[HookTable]:
    """Yield the dicts in which torch keeps the hooks of the modules and the weights."""
    for module in model.modules():
        yield from (module._forward_pre_hooks, module._forward_hooks)
        yield from (module._backward_pre_hooks, module._backward_hooks)
    for weight in model.parameters():
        yield from (weight._backward_hooks or {}, weight._post_accumulate_grad_hooks or {})


def _forward(task: Task, samples: int, in_bf16: bool) -> tuple[Tensor, int]:
    """Return the loss, and the bytes besides the weights that its graph holds."""
    weight, saved = first_trainable_weight(task.model), dict[int, int]()

    def record(tensor: Tensor) -> Tensor:
        if tensor.layout is torch.strided:
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    batch = task.samples(range(samples)).to(weight.device, weight.dtype)
    with (
        torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor),
        torch.autocast(weight.device.type, torch.bfloat16, enabled=in_bf16),
    ):
        loss = task.loss(call_model(task.model, batch.inputs), batch)
    for weight in task.model.parameters():
        saved.pop(weight.untyped_storage().data_ptr(), None)
    return loss, sum(saved.values())
