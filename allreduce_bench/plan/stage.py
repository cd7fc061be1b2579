"""What one rank holds and computes: its stage of the model, as a layout divides it."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from allreduce_bench.cases.traffic import Skew
from allreduce_bench.plan.layout import Layout
from allreduce_bench.plan.model import Layer, Model, Part, Shape
from allreduce_bench.plan.styles import local_shapes
from allreduce_bench.replay.fitting import Grouping

DTYPE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}


@dataclass(frozen=True)
class Step:
    """The work of one replica between two updates of the weights."""

    batch_size: int  # the sequences in a micro-batch
    sequence_length: int
    micro_batches: int = 1
    dtype: str = "bfloat16"  # of the compute. Gradients are always reduced in float32.
    skew: float = 1.0  # the first rank of an ep group gets this many times each other's tokens
    recomputes: bool = False  # Each layer's forward pass is run again in the backward pass.

    @property
    def tokens(self) -> int:
        """The tokens in a micro-batch."""
        return self.batch_size * self.sequence_length

    @property
    def itemsize(self) -> int:
        return DTYPE_BYTES[self.dtype]


class Unit(NamedTuple):
    """Parameters that FSDP gathers in one call: a layer's, its experts', or the rest."""

    elements: int  # padded, so that each parameter's first axis divides among the shards
    shards: Grouping
    copies: Grouping
    is_root: bool = False


@dataclass(frozen=True)
class Stage:
    """One stage of the pipeline, or without `pp` the whole model, as one of its ranks has it."""

    model: Model
    layout: Layout
    step: Step
    index: int = 0

    @property
    def is_first(self) -> bool:
        return self.index == 0

    @property
    def is_last(self) -> bool:
        return self.index == self.layout.pp - 1

    @cached_property
    def layers(self) -> Counter[Layer]:
        count = len(self.model.layers) // self.layout.pp
        return Counter(self.model.layers[self.index * count :][:count])

    @cached_property
    def embedding(self) -> Part:
        """Under `sp`, the embedding and the head are divided by their vocabulary."""
        return self.model.embedding._replace(style="colwise" if self.layout.sp > 1 else None)

    @cached_property
    def head(self) -> Part:
        return self.model.head._replace(style=self.embedding.style)

    @cached_property
    def units(self) -> Counter[Unit]:
        units = Counter[Unit]()
        for layer, count in self.layers.items():
            apart = [part for part in layer if part.kind == "experts" and self.layout.ep > 1]
            units[self.unit_of(part for part in layer if part not in apart)] += count
            if apart:
                units[self.unit_of(apart, of_experts=True)] += count
        root = [self.embedding] * self.is_first
        if self.is_last:
            shares_weight = self.model.is_tied and self.is_first
            root += [
                *self.model.final_parts,
                self.head._replace(shapes=self.head.shapes[shares_weight:]),
            ]
        if root:
            units[self.unit_of(root)._replace(is_root=True)] += 1
        return units

    def unit_of(self, parts: Iterable[Part], of_experts: bool = False) -> Unit:
        shards, copies = self.layout.data_groups(of_experts)
        elements = sum(
            _padded_elements(shape, shards.size, part.kind == "experts")
            for part in parts
            for shape in local_shapes(part, self.layout.tp, self.layout.ep)
        )
        return Unit(elements, shards, copies)

    @property
    def routed_rows(self) -> int:
        """How many copies of its tokens a rank sends to the experts in a micro-batch."""
        sharers = self.layout.tp if self.layout.ep > 1 else self.layout.sp
        return self.step.tokens // sharers * self.model.experts_per_token

    @property
    def rows_by_expert_rank(self) -> list[int]:
        """The part of `routed_rows` that goes to each rank of the ep group."""
        return Skew(self.step.skew).shares(self.routed_rows, self.layout.ep)

    @property
    def expert_rows(self) -> int:
        """How many rows the busiest rank's experts compute in a micro-batch."""
        return max(self.rows_by_expert_rank) * self.layout.ep

    def flops(self) -> float:
        """Return the operations of a step: 6 for each weight and token, and those of attention."""
        model, layout, step = self.model, self.layout, self.step

        def forward(part: Part, tokens: float) -> float:
            if part.kind == "experts":
                return 2 * self.expert_rows * part.elements / model.experts
            weight = local_shapes(part, layout.tp, 1)[0]
            is_whole = weight == part.shapes[0]
            return (
                2 * tokens / (layout.sp if is_whole else 1) * math.prod(weight) * (len(weight) > 1)
            )

        attention = 4 * step.tokens * step.sequence_length * model.attention_width / layout.tp
        layers = sum(
            count * (attention + sum(forward(part, step.tokens) for part in layer))
            for layer, count in self.layers.items()
        )
        head = self.is_last * forward(self.head, step.tokens)
        return step.micro_batches * ((3 + step.recomputes) * layers + 3 * head)


def _padded_elements(shape: Shape, shards: int, of_experts: bool) -> int:
    """Return a parameter's elements once FSDP has padded its first axis to divide among the shards.

    Experts that are fewer than the shards are divided on their second axis, with no padding.
    """
    rows, *rest = shape or (1,)
    if of_experts and rows < shards and rest[0] % shards == 0:
        return math.prod(shape)
    return -(-rows // shards) * shards * math.prod(rest)


def distinct_stages(model: Model, layout: Layout, step: Step) -> Iterator[Stage]:
    """Yield the stages, except any that is like the one before it, and so needs no more."""
    before = None
    for index in range(layout.pp):
        stage = Stage(model, layout, step, index)
        if (kind := (stage.layers, stage.is_first, stage.is_last)) != before:
            yield stage
        before = kind
