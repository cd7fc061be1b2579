"""The shapes of a decoder-only language model, read from its Hugging Face config."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from allreduce_bench.cases.hugging_face import short_name
from allreduce_bench.errors import BadInput
from allreduce_bench.frameworks.transformers import build_model, load_transformers, read_config

if TYPE_CHECKING:
    from torch.nn import Module

Shape = tuple[int, ...]
Kind = Literal["linear", "embedding", "experts", "router", "norm", "vector"]
_SIZES = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads")
_ATTENTION_TYPES = {"full_attention", "sliding_attention", "chunked_attention"}


class Part(NamedTuple):
    """A module that has parameters of its own. The first shape is that of its weight."""

    name: str  # inside its layer, as in `self_attn.q_proj`
    kind: Kind
    shapes: tuple[Shape, ...]
    style: str | None = None  # how the config's plan for tensor parallelism divides it

    @property
    def block(self) -> str:
        """The name of the module that holds it, such as `self_attn` or `mlp`."""
        return self.name.rpartition(".")[0]

    @property
    def is_in_attention(self) -> bool:
        return "attn" in self.block or "attention" in self.block

    @property
    def elements(self) -> int:
        return sum(map(math.prod, self.shapes))


Layer = tuple[Part, ...]


@dataclass(frozen=True, eq=False)
class Model:
    name: str
    layers: tuple[Layer, ...]
    embedding: Part
    final_parts: tuple[Part, ...]  # the last norm
    head: Part
    is_tied: bool  # The head's weight is the embedding's.
    scales_embedding: bool  # The embedding multiplies its own result, as in Gemma.
    heads: int
    key_value_heads: int
    attention_width: int  # the heads × their size
    rotary_key_width: int  # in multi-head latent attention, the part of a key that all heads share
    experts_per_token: int
    max_sequence_length: int | None

    @property
    def vocabulary(self) -> int:
        return self.head.shapes[0][0]

    @property
    def hidden_size(self) -> int:
        return self.embedding.shapes[0][1]

    @property
    def layer_parts(self) -> list[Part]:
        """The distinct parts of all layers."""
        return [*dict.fromkeys(part for layer in dict.fromkeys(self.layers) for part in layer)]

    @property
    def experts(self) -> int:
        """The experts in a layer, or 0 if the model has none."""
        return next((part.shapes[0][0] for part in self.layer_parts if part.kind == "experts"), 0)

    @property
    def parameters(self) -> int:
        inside = sum(part.elements for layer in self.layers for part in layer)
        outside = sum(part.elements for part in (self.embedding, *self.final_parts, self.head))
        return inside + outside - self.is_tied * self.embedding.elements


class _NotCovered(Exception):
    """Says what a model has that the rules do not know."""


def read_model(source: str) -> Model:
    """Build the model without its weights, and return its shapes. Refuse one with no rules."""
    name, config = short_name(source), read_config(source)
    load_transformers()
    import torch

    with torch.device("meta"):
        built = build_model(name, config, default_head="CAUSAL_LM")
    try:
        model = _describe(name, built)
    except (_NotCovered, AttributeError, RuntimeError) as error:  # A config may lack a size.
        reason = (
            error if isinstance(error, _NotCovered) else "its config has no single size of a head"
        )
        raise BadInput(
            f"the rules of `plan` do not cover {type(built).__name__}, as {reason}. They are for "
            "decoder-only transformers such as Llama and Mixtral. Profile a real step, and give "
            "that to `replay`"
        ) from None
    aliases = getattr(built.config, "attribute_map", {})
    if missing := [key for key in _SIZES if not {key, aliases.get(key)} & config.keys()]:
        raise BadInput(
            f"the config of {name} lacks {', '.join(missing)}, so its size would be a guess. Give "
            "the model's whole config.json"
        )
    return model


def _describe(name: str, built: Any) -> Model:
    from torch.nn import Embedding, ModuleList

    config, base = built.config, built.base_model
    causal = load_transformers().MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if type(built) is not causal or config.get_text_config() is not config:
        raise _NotCovered("it is not a causal model of text alone")
    stacks = {key: child for key, child in base.named_children() if isinstance(child, ModuleList)}
    if len(stacks) != 1 or not all(stacks.values()):
        raise _NotCovered("it is not one stack of layers")
    if others := set(getattr(config, "layer_types", None) or ()) - _ATTENTION_TYPES:
        raise _NotCovered(f"it has layers of the type {min(others)}")
    ((stack_name, stack),) = stacks.items()
    plans = (getattr(config, f"base_model_{kind}_plan", None) or {} for kind in ("tp", "ep"))
    tp_plan, ep_plan = (
        {key.removeprefix(f"{stack_name}.*."): style for key, style in plan.items()}
        for plan in plans
    )
    layers = tuple(tuple(_parts_of(layer, tp_plan, ep_plan)) for layer in stack)
    prefix = f"{built.base_model_prefix}.{stack_name}."
    outside = [*_parts_of(built, {}, {}, skipped=prefix)]
    embeddings, heads = ([p for p in outside if p.kind == kind] for kind in ("embedding", "linear"))
    if len(embeddings) != 1 or len(heads) != 1:
        raise _NotCovered("it has more than an embedding, a norm and a head around its layers")
    for layer in dict.fromkeys(layers):
        if not any(part.is_in_attention and part.kind == "linear" for part in layer):
            raise _NotCovered("a layer has no attention")
        if any(part.kind == "embedding" for part in layer):
            raise _NotCovered("a layer has an embedding")
    attention_heads = config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // attention_heads
    model = Model(
        name,
        layers,
        embeddings[0],
        tuple(part for part in outside if part not in (*embeddings, *heads)),
        heads[0],
        is_tied=built.get_output_embeddings().weight is built.get_input_embeddings().weight,
        scales_embedding=type(built.get_input_embeddings()) is not Embedding,
        heads=attention_heads,
        key_value_heads=getattr(config, "num_key_value_heads", None) or attention_heads,
        attention_width=attention_heads * (getattr(config, "v_head_dim", None) or head_size),
        rotary_key_width=getattr(config, "qk_rope_head_dim", None) or 0,
        experts_per_token=getattr(config, "num_experts_per_tok", None) or 0,
        max_sequence_length=getattr(config, "max_position_embeddings", None),
    )
    if model.parameters != sum(each.numel() for each in built.parameters() if each.requires_grad):
        raise _NotCovered("some of its weights are shared or frozen")
    if model.experts and not 0 < model.experts_per_token <= model.experts:
        raise _NotCovered("its config does not say how many experts a token goes to")
    return model


def _parts_of(
    parent: "Module", tp_plan: Mapping[str, str], ep_plan: Mapping[str, str], skipped: str = " "
) -> Iterator[Part]:
    """Yield the modules that have parameters, except those whose names start with `skipped`."""
    from torch import nn

    for name, module in parent.named_modules():
        shapes = tuple(tuple(each.shape) for each in module.parameters(recurse=False))
        if not shapes or name.startswith(skipped):
            continue
        class_name = type(module).__name__
        kind: Kind
        if ep_plan.get(name) == "ep_dispatch_experts":
            kind = "experts"
        elif type(module) is nn.Linear:
            kind = "linear"
        elif isinstance(module, nn.Embedding):
            kind = "embedding"
        elif class_name.endswith("Norm"):
            kind = "norm"
        elif class_name.endswith("Router") and ep_plan:
            kind = "router"
        elif all(len(shape) <= 1 for shape in shapes):
            kind = "vector"
        else:
            raise _NotCovered(f"it has a {class_name}")
        yield Part(name, kind, shapes, None if kind == "experts" else tp_plan.get(name))
