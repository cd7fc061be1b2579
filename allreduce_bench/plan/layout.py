"""A parallel layout: its dimensions, the ranks of their groups, and whether it suits a model."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from allreduce_bench.errors import BadInput, choose
from allreduce_bench.plan.model import Model
from allreduce_bench.plan.styles import PLAIN_STYLES, STYLES
from allreduce_bench.replay.fitting import Grouping

DIMENSIONS = ("tp", "sp", "ep", "fsdp", "dp", "pp")
MAX_RANKS = 1 << 20


@dataclass(frozen=True)
class Layout:
    """The ranks form a mesh of pp × dp × fsdp × tp, in which tp's ranks are neighbours.

    `sp` is 1, or else equal to `tp`, whose groups it uses. `ep` adds no ranks either: it spreads
    the experts over neighbouring ranks of the mesh.
    """

    tp: int = 1
    sp: int = 1
    ep: int = 1
    fsdp: int = 1
    dp: int = 1
    pp: int = 1

    def __str__(self) -> str:
        used = [f"{name}={size}" for name in DIMENSIONS if (size := getattr(self, name)) > 1]
        return ",".join(used) or "dp=1"

    @property
    def ranks(self) -> int:
        return self.tp * self.replicas * self.pp

    @property
    def replicas(self) -> int:
        """How many different batches are trained on at once."""
        return self.fsdp * self.dp

    def data_groups(self, of_experts: bool) -> tuple[Grouping, Grouping]:
        """Return the groups that FSDP shards a parameter over, and those that hold its copies."""
        inner = self.ep if of_experts else self.tp
        shards = max(1, self.fsdp * self.tp // inner)
        copies = self.replicas * self.tp // inner // shards
        return Grouping(shards, inner), Grouping(copies, inner * shards)

    def on_ranks(self, ranks: int) -> "Layout":
        """Return the layout with `dp` copies of it on all these ranks, if it has no `dp` yet."""
        can_fill = self.dp == 1 and ranks % self.ranks == 0
        return replace(self, dp=ranks // self.ranks) if can_fill else self


def parse_layout(text: str) -> Layout:
    sizes: dict[str, int] = {}
    for word in re.sub(r"\s*=\s*", "=", text.lower()).replace(",", " ").split() or [""]:
        name, _, size = word.partition("=")
        name = choose("dimension", name, DIMENSIONS)
        if name in sizes or not (word == "sp" or re.fullmatch(r"[1-9][0-9]{0,6}", size)):
            raise BadInput(f"bad layout {text!r}. Give each size once, as in tp=8,fsdp=4")
        sizes[name] = int(size or 0)
    tp = sizes.setdefault("tp", sizes.get("sp") or 1)
    if sizes.get("sp") == 0:  # A bare `sp` takes the size of `tp`.
        sizes["sp"] = tp if tp > 1 else 0
    if sizes.get("sp", 1) not in (1, tp):
        raise BadInput("sp uses the groups of tp, so they have one size. Write it as in tp=8,sp=8")
    if not {"fsdp", "dp"} & set(sizes):  # The ranks of ep need a data dimension to lie in.
        sizes["fsdp"] = max(1, sizes.get("ep", 1) // tp)
    if (layout := Layout(**sizes)).ranks > MAX_RANKS:
        raise BadInput(f"{layout} has more than the limit of {MAX_RANKS:,} ranks. Give fewer")
    return layout


def why_unsuitable(layout: Layout, model: Model, ranks: int, sequence_length: int) -> str | None:
    """Return why the model cannot be trained in this layout, or None if it can."""
    tp, ep, sharded = layout.tp, layout.ep, layout.fsdp * layout.tp
    if layout.ranks != ranks:
        return f"it takes {layout.ranks} ranks, and there are {ranks}"
    if reason := tp > 1 and _why_no_tensor_parallelism(model, layout.sp > 1):
        return reason
    if ep > 1 and not model.experts:
        return f"{model.name} has no experts"
    counts = [
        ("pp", len(model.layers), "layers"),
        ("tp", model.heads, "attention heads"),
        ("tp", model.key_value_heads, "key and value heads"),
        ("ep", model.experts, "experts"),
        ("ep", layout.replicas * tp, "ranks of tp, fsdp and dp"),
        ("sp", model.vocabulary, "tokens of the vocabulary"),
        ("sp" if ep == 1 else "tp", sequence_length, "tokens of a sequence"),
    ]
    for part in model.layer_parts if tp > 1 else ():
        if (axis := STYLES[part.style].divided_axis) is not None:
            counts.append(("tp", part.shapes[0][axis], f"features of {part.name}"))
    for name, count, what in counts:
        if count % getattr(layout, name):
            return f"{name}={getattr(layout, name)} does not divide the {count} {what}"
    if ep > 1 and (ep % tp or (sharded % ep and ep % sharded)):
        return "ep must be a multiple of tp, and a divisor or a multiple of tp × fsdp"
    return None


def _why_no_tensor_parallelism(model: Model, has_sp: bool) -> str | None:
    parts = model.layer_parts
    if unknown := {str(part.style) for part in parts if part.style not in STYLES}:
        return f"the rules do not cover the style {min(unknown)} in {model.name}'s plan for tp"
    divided = {part.block for part in parts if STYLES[part.style].divided_axis is not None}
    if not divided:
        return f"the config of {model.name} has no plan for tensor parallelism"
    linears = [part for part in parts if part.kind == "linear"]
    linears = [part for part in linears if part.block in divided or part.is_in_attention]
    if has_sp and (other := next((p for p in linears if p.style not in PLAIN_STYLES), None)):
        return f"sp needs a plan of colwise and rowwise layers, and {other.name} is neither"
    return None


def suitable_layouts(model: Model, ranks: int, sequence_length: int) -> Iterator[Layout]:
    """Yield every layout that divides the ranks and the model."""
    tps, pps, eps = (
        _divisors(math.gcd(ranks, count))
        for count in (model.key_value_heads, len(model.layers), model.experts or 1)
    )
    for tp, pp, ep in product(tps, pps, eps):
        replicas = ranks // (tp * pp)
        for fsdp, sp in product(_divisors(replicas), sorted({1, tp})):
            layout = Layout(tp, sp, ep, fsdp, replicas // fsdp, pp)
            if not why_unsuitable(layout, model, ranks, sequence_length):
                yield layout


def require_suitable(layout: Layout, model: Model, ranks: int, sequence_length: int) -> None:
    """Refuse a layout that does not divide the ranks or the model. Name the nearest that does."""
    if not (reason := why_unsuitable(layout, model, ranks, sequence_length)):
        return

    def distance(other: Layout) -> tuple[float, ...]:
        ratios = [getattr(other, name) / getattr(layout, name) for name in DIMENSIONS]
        changes = [round(abs(math.log(ratio)), 9) for ratio in ratios]
        return sum(changes), (other.sp > 1) != (layout.sp > 1), other.pp, other.tp, other.dp

    nearest = min(suitable_layouts(model, ranks, sequence_length), key=distance)
    other_ranks = f", or give --ranks {layout.ranks}" * (layout.ranks != ranks)
    raise BadInput(
        f"{layout} cannot be used: {reason}. Try the nearest that can, {nearest}{other_ranks}"
    )


def _divisors(number: int) -> list[int]:
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return sorted({*small, *(number // divisor for divisor in small)})
