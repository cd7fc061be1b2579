"""Estimating the most that a rank's tensors take in a step. docs/plan.md has the method."""

from typing import NamedTuple

from allreduce_bench.analysis import group_by
from allreduce_bench.plan.model import Layer, Part
from allreduce_bench.plan.stage import Stage
from allreduce_bench.plan.styles import PLAIN_STYLES

_STATE_BYTES = 12  # a float32 weight, and Adam's two moments
_LOSS_BYTES = 12  # for each logit in float32: its log-softmax, and two gradients


class Memory(NamedTuple):
    """A rank's bytes at the step's peak."""

    state: float  # weights and optimizer
    gradients: float
    activations: float
    buffers: float  # gathered or converted weights, and gradients on their way to be reduced

    @property
    def total(self) -> float:
        return sum(self)


def peak_memory(stage: Stage) -> Memory:
    """Return the larger of the memory as a backward pass begins, and as it ends."""
    layout, step, units = stage.layout, stage.step, stage.units
    own = sum(count * unit.elements / unit.shards.size for unit, count in units.items())
    # A unit needs a copy of its weights to compute with if it is sharded, or has another dtype.
    copied = {
        u: u.elements * step.itemsize * (u.shards.size > 1 or step.itemsize < 4) for u in units
    }
    if layout.pp > 1:  # A stage keeps all of its weights and gradients whole, until the step ends.
        weights: float = sum(count * copied[unit] for unit, count in units.items())
        gradients: float = 4 * sum(count * unit.elements for unit, count in units.items())
    else:  # The root stays whole, beside the layer that computes and the next one.
        in_layers = sum(count * copied[unit] for unit, count in units.items() if not unit.is_root)
        root = sum(copied[unit] for unit in units if unit.is_root)
        weights, gradients = root + 2 * in_layers / stage.layers.total(), 4 * own
    # A unit's gradients are first whole, and are then copied in float32 to be reduced.
    reducing = max(unit.elements * (step.itemsize + 4 * (unit.shards.size > 1)) for unit in units)
    in_flight = min(step.micro_batches, layout.pp - stage.index)
    kept, passing = _activation_bytes(stage)
    earlier = gradients if step.micro_batches > 1 else 0
    begins = Memory(_STATE_BYTES * own, earlier, in_flight * kept + passing, weights)
    ends = Memory(_STATE_BYTES * own, gradients, (in_flight - 1) * kept, weights + reducing)
    return max(begins, ends, key=sum)


def _activation_bytes(stage: Stage) -> tuple[float, float]:
    """Return what a micro-batch keeps for its backward pass, and what that needs for a moment."""
    model, step = stage.model, stage.step
    saved = {layer: _saved_by_layer(stage, layer) for layer in stage.layers}
    kept = sum(count * saved[layer] for layer, count in stage.layers.items())
    hidden = step.tokens * model.hidden_size / stage.layout.sp
    passing: float = stage.is_last * step.tokens * model.vocabulary * _LOSS_BYTES
    if step.recomputes:
        kept = stage.layers.total() * hidden * step.itemsize
        passing = max(passing, *saved.values())
    return kept + stage.is_last * hidden * (4 + 2 * step.itemsize), passing


def _saved_by_layer(stage: Stage, layer: Layer) -> float:
    """Return the bytes that a layer saves in a micro-batch, if attention saves no scores."""
    model, layout, step = stage.model, stage.layout, stage.step
    hidden, itemsize, saved = model.hidden_size, step.itemsize, 0.0

    def inner_width(linear: Part) -> float:
        """Return the width of the side that is not the hidden state, which a norm accounts for."""
        outputs, inputs = linear.shapes[0]
        width = outputs if inputs == hidden else inputs if outputs == hidden else inputs + outputs
        return width / (layout.tp if linear.style in PLAIN_STYLES else layout.sp)

    for block, parts in group_by(layer, lambda part: part.block).items():
        widths = [inner_width(part) for part in parts if part.kind == "linear"]
        norms = sum(part.kind == "norm" for part in parts)
        per_token = itemsize * sum(widths)
        if not block:  # A norm saves its input in float32, and its output before and after scaling.
            per_token += norms * hidden * (4 + 2 * itemsize) / layout.sp
        elif parts[0].is_in_attention:  # Its norms are on the queries and the keys.
            per_token += norms * (4 + itemsize) * sum(widths) / 4
        elif widths and sum(widths) >= 3 * min(widths):  # A gated MLP saves its activation too.
            per_token += itemsize * min(widths)
        if layout.sp > 1 and any(part.style in PLAIN_STYLES for part in parts):
            per_token += itemsize * hidden * (1 - 1 / layout.sp)  # It saves the gathered sequence.
        saved += step.tokens * per_token
    for experts in (part for part in layer if part.kind == "experts"):
        inner = experts.elements / model.experts / hidden * 4 / 3
        saved += itemsize * (stage.expert_rows * (inner + hidden) + stage.routed_rows * hidden)
    return saved
