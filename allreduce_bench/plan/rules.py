"""The collectives that each dimension of a layout makes in a step. docs/plan.md lists the rules."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from allreduce_bench.plan.model import Layer, Part
from allreduce_bench.plan.stage import Stage
from allreduce_bench.plan.styles import PLAIN_STYLES, STYLES, Calls
from allreduce_bench.replay.fitting import Grouping, grouping_of
from allreduce_bench.replay.traces.calls import CallKind, Splits, TracedCall

# Compute goes on beside these. It waits for the result of every call of tp, sp and ep.
HIDEABLE_DIMENSIONS = ("fsdp", "dp", "pp")
TIED = "tied weights"  # the dimension of the call between the first stage and the last


class PlannedCall(NamedTuple):
    dimension: str
    call: TracedCall

    @property
    def grouping(self) -> Grouping:
        return grouping_of(self.call)


_Calls = Iterator[PlannedCall]


def step_calls(stage: Stage) -> Counter[PlannedCall]:
    """Return the calls that one rank of this stage makes in a step, and how often it makes each."""
    step, calls = stage.step, Counter[PlannedCall]()

    def add(planned: Iterable[PlannedCall], times: int) -> None:
        for one in planned:
            if times and one.grouping.size > 1:
                calls[one] += times

    for layer, count in stage.layers.items():
        for rule in (_sequence_parallel if stage.layout.sp > 1 else _tensor_parallel, _experts):
            forward, backward = rule(stage, layer)
            add(forward, count * step.micro_batches * (1 + step.recomputes))
            add(backward, count * step.micro_batches)
    add(_sequence_parallel_ends(stage), step.micro_batches)
    for planned, times in (*_data_parallel(stage), *_pipeline(stage)):
        add([planned], times)
    return calls


def _call(dimension: str, group: Grouping, name: str, elements: int, dtype: str) -> PlannedCall:
    kind = CallKind(name, dtype, group.size)
    return PlannedCall(dimension, TracedCall(kind, elements, stride=group.stride))


def _on_tp_group(stage: Stage, dimension: str, name: str, elements: int) -> PlannedCall:
    return _call(dimension, Grouping(stage.layout.tp), name, elements, stage.step.dtype)


def _tensor_parallel(stage: Stage, layer: Layer) -> tuple[list[PlannedCall], list[PlannedCall]]:
    """Return a layer's forward and backward calls: those of each part's style."""

    def calls_of(part: Part, calls: Calls) -> _Calls:
        weight, tokens = part.shapes[0], stage.step.tokens
        widths = {"output": weight[0], "input": weight[-1]}
        widths["rotary keys"] = stage.model.rotary_key_width
        for name, tensor in calls:
            sizes = (
                map(math.prod, part.shapes) if tensor == "weights" else [tokens * widths[tensor]]
            )
            yield from (_on_tp_group(stage, "tp", name, size) for size in sizes)

    styled = [(part, STYLES[part.style]) for part in layer if stage.layout.tp > 1 and part.style]
    return (
        [call for part, style in styled for call in calls_of(part, style.forward)],
        [call for part, style in styled for call in calls_of(part, style.backward)],
    )


def _sequence_parallel(stage: Stage, layer: Layer) -> tuple[list[PlannedCall], list[PlannedCall]]:
    """Return a layer's forward and backward calls, where each rank has a part of the sequence.

    A block that tp divides gathers the sequence, and scatters its result again.
    """
    blocks = {part.block for part in layer if part.style in PLAIN_STYLES}
    around = [*_gather_and_scatter(stage)] * len(blocks)
    is_whole = [
        part
        for part in layer
        if part.style not in PLAIN_STYLES and (part.kind != "experts" or stage.layout.ep == 1)
    ]
    return around, [*around, *_sum_gradients(stage, is_whole)]


def _sequence_parallel_ends(stage: Stage) -> _Calls:
    """Yield the calls of the embedding and of the head, which sp divides by their vocabulary."""
    if stage.layout.sp > 1 and stage.is_first:
        elements = stage.step.tokens * stage.model.hidden_size
        for name in (
            "allreduce" if stage.model.scales_embedding else "reduce_scatter",
            "allgather",
        ):
            yield _on_tp_group(stage, "sp", name, elements)
    if stage.layout.sp > 1 and stage.is_last:
        yield from _gather_and_scatter(stage)
        yield _on_tp_group(stage, "sp", "allgather", stage.step.tokens * stage.model.vocabulary)
        yield from _sum_gradients(stage, stage.model.final_parts)


def _gather_and_scatter(stage: Stage) -> _Calls:
    for name in ("allgather", "reduce_scatter"):
        yield _on_tp_group(stage, "sp", name, stage.step.tokens * stage.model.hidden_size)


def _sum_gradients(stage: Stage, parts: Iterable[Part]) -> _Calls:
    """Yield the calls for parameters that every rank of sp has, and uses on its own tokens."""
    for shape in (shape for part in parts for shape in part.shapes):
        yield _on_tp_group(stage, "sp", "allreduce", math.prod(shape))


def _experts(stage: Stage, layer: Layer) -> tuple[list[PlannedCall], list[PlannedCall]]:
    """Return a layer's forward and backward calls, in which tokens go to their experts and back."""
    model, layout, step = stage.model, stage.layout, stage.step
    if layout.ep == 1 or not any(part.kind == "experts" for part in layer):
        return [], []
    group, hidden = Grouping(layout.ep), model.hidden_size
    there = back = _call("ep", group, "alltoall", stage.routed_rows * hidden, step.dtype)
    if step.skew != 1:  # These are the splits of the group's first rank.
        sent = tuple(rows * hidden for rows in stage.rows_by_expert_rank)
        received = (sent[0],) * layout.ep
        there, back = (
            _uneven(there, Splits(*sides)) for sides in ((sent, received), (received, sent))
        )
    forward, backward = (
        [_call("ep", group, "alltoall", model.experts, "int64"), there, back],
        [there, back],
    )
    if layout.sp == 1:  # The ranks of tp share the tokens out, and must gather the results.
        tokens = _on_tp_group(stage, "ep", "allgather", step.tokens * hidden)
        weights = _on_tp_group(stage, "ep", "allgather", step.tokens * model.experts_per_token)
        forward, backward = [*forward, tokens], [*backward, tokens, weights]
    return forward, backward


def _uneven(even: PlannedCall, splits: Splits) -> PlannedCall:
    kind = even.call.kind._replace(collective="alltoallv")
    return even._replace(call=TracedCall(kind, sum(splits.sent), splits=splits))


def _data_parallel(stage: Stage) -> Iterator[tuple[PlannedCall, int]]:
    """Yield FSDP's calls and their counts. In a pipeline, it gathers once a step."""
    has_pipeline = stage.layout.pp > 1
    rounds = 1 if has_pipeline else stage.step.micro_batches
    for (elements, shards, copies, is_root), count in stage.units.items():
        gathers = rounds * (1 if is_root or has_pipeline else 2)
        yield _call("fsdp", shards, "allgather", elements, stage.step.dtype), count * gathers
        yield _call("fsdp", shards, "reduce_scatter", elements, "float32"), count * rounds
        yield _call("dp", copies, "allreduce", elements // shards.size, "float32"), count


def _pipeline(stage: Stage) -> Iterator[tuple[PlannedCall, int]]:
    """Yield the stage's sends and their count, and the sum of a tied weight's two gradients."""
    layout, step = stage.layout, stage.step
    group = Grouping(layout.pp, layout.ranks // layout.pp)
    elements = step.tokens * stage.model.hidden_size // layout.sp
    neighbours = 2 - stage.is_first - stage.is_last
    yield _call("pp", group, "sendrecv", elements, step.dtype), neighbours * step.micro_batches
    if stage.model.is_tied and neighbours == 1:
        # All ranks must take part in a measurement, so every stage is paired if that is possible.
        pairs = Grouping(2, layout.ranks // 2) if layout.pp % 2 == 0 else group
        shard = stage.unit_of([stage.embedding]).elements // layout.fsdp
        yield _call(TIED, pairs, "allreduce", shard, "float32"), 1
