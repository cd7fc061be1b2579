"""A real training step in a layout, on PyTorch's own tensor, data and pipeline parallelism.

It shares no arithmetic with `plan`. Expert parallelism, which PyTorch lacks, is transformers'.
"""

from collections import Counter
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.distributed_c10d import _resolve_process_group
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.distributed.expert_parallel import apply_expert_parallelism
from transformers.distributed.tensor_parallel import ALL_PARALLEL_STYLES

TORCH_STYLES = {
    "colwise": ColwiseParallel,
    "rowwise": RowwiseParallel,
    "colwise_gather_output": partial(ColwiseParallel, output_layouts=Replicate()),
    "rowwise_split_input": partial(RowwiseParallel, input_layouts=Replicate()),
}
# Each operator's collective, and the argument that has its size. With None, its result has.
OPERATORS = {
    "allreduce_": ("allreduce", 0),
    "all_reduce": ("allreduce", 0),
    "_allgather_base_": ("allgather", 0),
    "all_gather_into_tensor": ("allgather", None),
    "_reduce_scatter_base_": ("reduce_scatter", 1),
    "reduce_scatter_tensor": ("reduce_scatter", 0),
    "alltoall_base_": ("alltoall", 1),
    "all_to_all_single": ("alltoall", 0),
    "send": ("sendrecv", 0),
}
NOT_CALLS = ("wait_tensor", "_wrap_tensor_autograd", "recv_")


class CallRecorder(TorchDispatchMode):
    """Counts each collective by its name, dtype, bytes and ranks. An unknown one raises."""

    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if any(kind.__name__ in ("DTensor", "AsyncCollectiveTensor") for kind in types):
            return NotImplemented  # It comes back as calls on plain tensors.
        result = operator(*arguments, **options or {})
        if "c10d" in operator.namespace and operator._opname not in NOT_CALLS:
            name, place = OPERATORS[operator._opname]
            (tensor,) = tree_leaves(result if place is None else arguments[place])
            names = (argument.name for argument in operator._schema.arguments)
            ranks = _ranks_of(dict(zip(names, arguments, strict=False)))
            self.calls[name, str(tensor.dtype).removeprefix("torch."), tensor.nbytes, ranks] += 1
        return result


def _ranks_of(arguments):
    if isinstance(group := arguments.get("group_name"), str):
        group = _resolve_process_group(group)
    group = group or dist.ProcessGroup.unbox(arguments["process_group"])
    return tuple(dist.get_process_group_ranks(group))


class Stage(nn.Module):
    """Some of a model's layers. It takes tokens if it is the first, and else hidden states."""

    def __init__(self, model, index, count, step):
        super().__init__()
        base, each = model.base_model, len(model.base_model.layers) // count
        base.layers = base.layers[index * each :][:each]
        self.base, self.head = base, model.get_output_embeddings() if index == count - 1 else None
        if index:
            base.set_input_embeddings(nn.Identity())
        if not self.head:
            base.norm = nn.Identity()
        self._positions = torch.arange(step.sequence_length)[None]
        self.mask = None

    def forward(self, values):
        given = {"input_ids" if values.ndim == 2 else "inputs_embeds": values}
        options = {"position_ids": self._positions, "attention_mask": self.mask, "use_cache": False}
        hidden = self.base(**given, **options).last_hidden_state
        return self.head(hidden) if self.head else hidden


def _matching(model, plan):
    """Returns the plan's entries for the layers, with each layer's number in place of `*`."""
    names = {*dict(model.named_modules()), *dict(model.named_parameters())}
    numbers = range(len(model.layers))
    every = {key.replace("*", str(n)): style for key, style in plan.items() for n in numbers}
    return {key: style for key, style in every.items() if key in names and "layers." in key}


def _divide_tensors(model, mesh):
    base = model.base_model
    for name, style in _matching(base, model.config.base_model_tp_plan).items():
        module = base.get_submodule(name)
        if style in TORCH_STYLES:
            parallelize_module(module, mesh, TORCH_STYLES[style](), src_data_rank=None)
        else:
            ALL_PARALLEL_STYLES[style].install_forward(module, mesh, config=model.config)


def _divide_the_sequence(model, mesh, has_ep):
    def gather(module, arguments, options):
        def whole(part):
            return DTensor.from_local(part, mesh, [Shard(part.ndim - 2)]).redistribute(
                placements=[Replicate()]
            )

        if arguments:
            return (whole(arguments[0]), *arguments[1:]), options
        return arguments, options | {"hidden_states": whole(options["hidden_states"])}

    base, embedding, head = model.base_model, model.get_input_embeddings(), model.lm_head
    is_tied, plan = (
        head.weight is embedding.weight,
        _matching(base, model.config.base_model_tp_plan),
    )
    divided = {
        embedding: RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        head: ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
    }
    for name, style in plan.items():
        if style == "colwise":
            divided[base.get_submodule(name)] = ColwiseParallel()
        elif style == "rowwise":
            is_flat = "shared_expert" in name and "experts" not in name
            divided[base.get_submodule(name)] = RowwiseParallel(output_layouts=Shard(1 - is_flat))
            block = base.get_submodule(name.rpartition(".")[0])
            block.register_forward_pre_hook(gather, with_kwargs=True)
    for name, module in model.named_modules():
        if module in divided:
            parallelize_module(module, mesh, divided[module], src_data_rank=None)
        elif [*module.parameters(recurse=False)] and not (has_ep and name.endswith(".experts")):
            ALL_PARALLEL_STYLES["replicated_with_grad_allreduce"].install_forward(module, mesh)
    if is_tied:
        head.weight = embedding.weight


def _route_by_skew(experts, ranks, skew):
    """Makes each rank send `skew` tokens to the first rank's experts for one to each other's."""
    turns = torch.tensor([0] * (int(skew) - 1) + [*range(ranks)]) * experts.num_experts

    def reroute(module, arguments):
        hidden, chosen, weights = arguments
        return hidden, turns[torch.arange(chosen.numel()) % len(turns)].view_as(chosen), weights

    experts.register_forward_pre_hook(reroute)


class RealStep:
    """This rank's part of a model in a layout. Creating it is collective, and so is `run`."""

    def __init__(self, config, layout, step):
        config, dtype = AutoConfig.for_model(**config), getattr(torch, step.dtype)
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).train()
        sizes = layout.pp, layout.dp, layout.fsdp, layout.tp, 1
        mesh = init_device_mesh("cpu", sizes, mesh_dim_names=("pp", "dp", "fsdp", "tp", "alone"))
        if step.recomputes:
            model.gradient_checkpointing_enable({"use_reentrant": False, "early_stop": False})
        if layout.sp > 1:
            _divide_the_sequence(model, mesh["tp"], layout.ep > 1)
        elif layout.tp > 1:
            _divide_tensors(model, mesh["tp"])
        expert_mesh = layout.ep > 1 and self._spread_experts(model, mesh, layout, step.skew)
        self.index, self._step, self._has_dp = mesh["pp"].get_local_rank(), step, layout.dp > 1
        is_tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
        self.module = Stage(model, self.index, layout.pp, step)
        if layout.sp > 1:  # transformers would make a mask for this rank's part of the sequence.
            self.module.mask = torch.zeros(1, 1, *[step.sequence_length] * 2, dtype=dtype)
        how = {"mp_policy": MixedPrecisionPolicy(dtype, torch.float32)}
        how |= {"reshard_after_forward": False} if layout.pp > 1 else {}
        for name, module in self.module.named_modules():
            if expert_mesh and name.endswith(".experts"):
                _shard(module, expert_mesh, layout.ep, how)
        for module in (*self.module.base.layers, self.module):
            _shard(module, mesh["dp", "fsdp"], 1, how)
        self._optimizer = torch.optim.AdamW(self.module.parameters(), foreach=False)
        torch.manual_seed(mesh["dp"].get_local_rank() * layout.fsdp + mesh["fsdp"].get_local_rank())
        shape = step.micro_batches * step.batch_size, step.sequence_length
        self._tokens, self._schedule, self._tied = (
            torch.randint(config.vocab_size, shape),
            None,
            None,
        )
        if layout.pp > 1:
            stage = pipelining.PipelineStage(
                self.module,
                self.index,
                layout.pp,
                torch.device("cpu"),
                group=mesh["pp"].get_group(),
            )
            self._schedule = pipelining.Schedule1F1B(stage, step.micro_batches, _loss)
            if is_tied:
                ends = mesh.mesh.flatten(1)[[0, -1]].T.tolist()
                self._tied, _ = dist.new_subgroups_by_enumeration(ends)

    @staticmethod
    def _spread_experts(model, mesh, layout, skew):
        """Returns the mesh that FSDP then shards the experts on."""
        shards = max(1, layout.fsdp * layout.tp // layout.ep)
        sizes = (
            layout.pp,
            dist.get_world_size() // (layout.pp * shards * layout.ep),
            shards,
            layout.ep,
        )
        own = init_device_mesh("cpu", sizes, mesh_dim_names=("pp", "copies", "shards", "ep"))
        plan = _matching(model.base_model, model.config.base_model_ep_plan)
        sharing = mesh["alone" if layout.sp > 1 else "tp"]
        apply_expert_parallelism(model.base_model, own["ep"], sharing, plan, "all_to_all")
        for name, style in plan.items():
            if style == "ep_dispatch_experts":
                _route_by_skew(model.base_model.get_submodule(name), layout.ep, skew)
        return own["copies", "shards"]

    def run(self):
        if self._schedule:
            target = {"target": self._tokens} if self.module.head else {}
            self._schedule.step(*[self._tokens] * (self.index == 0), **target, return_outputs=False)
        else:
            for number, tokens in enumerate(self._tokens.split(self._step.batch_size), 1):
                self.module.set_requires_all_reduce(number == self._step.micro_batches)
                _loss(self.module(tokens), tokens).backward()
        if self._tied:
            end = self.module.head or self.module.base.get_input_embeddings()
            dist.all_reduce(end.weight.grad.to_local(), group=self._tied)
        self._optimizer.step()
        self._optimizer.zero_grad()


def _shard(module, mesh, ep, how):
    def placement(parameter):
        has_few_experts = parameter.ndim == 3 and len(parameter) // ep < mesh.size(1)
        return Shard(1) if has_few_experts else None

    fully_shard(module, mesh=mesh, shard_placement_fn=placement, **how)


def _loss(logits, tokens):
    return nn.functional.cross_entropy(logits.flatten(0, 1).float(), tokens.flatten())
