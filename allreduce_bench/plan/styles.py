"""What each style in a config's plan for tensor parallelism divides, and what it communicates."""

from typing import Literal, NamedTuple

from allreduce_bench.plan.model import Part, Shape

# A linear layer's input or output, the keys' rotary part in latent attention, or the weights.
Tensor = Literal["input", "output", "rotary keys", "weights"]
Calls = tuple[tuple[str, Tensor], ...]  # collectives, each with the tensor that it is on


class Style(NamedTuple):
    divided_axis: int | None = None  # of the weight: 0 is its output, and 1 its input
    forward: Calls = ()
    backward: Calls = ()


_GATHERS_OUTPUT = Style(0, (("allgather", "output"),), (("allreduce", "input"),))
_SPLITS_INPUT = Style(1, (("allreduce", "output"),), (("allgather", "input"),))
STYLES: dict[str | None, Style] = {
    None: Style(),
    "colwise": Style(0, backward=(("allreduce", "input"),)),
    "rowwise": Style(1, forward=(("allreduce", "output"),)),
    "colwise_gather_output": _GATHERS_OUTPUT,
    "colwise_rep": _GATHERS_OUTPUT,
    "rowwise_split_input": _SPLITS_INPUT,
    "rowwise_rep": _SPLITS_INPUT,
    "replicated_with_grad_allreduce": Style(backward=(("allreduce", "weights"),)),
    "mla_kv_a_proj": Style(backward=(("allreduce", "rotary keys"),)),
}
PLAIN_STYLES = ("colwise", "rowwise")  # Their inner activations stay divided.


def local_shapes(part: Part, tp: int, ep: int) -> list[Shape]:
    """Return the shapes of a part's parameters on one rank, before FSDP divides them."""
    axis, ranks = STYLES[part.style if tp > 1 else None].divided_axis, tp
    if part.kind == "experts":
        axis, ranks = 0, ep
    return [
        tuple(size // ranks if at == axis else size for at, size in enumerate(shape))
        for shape in part.shapes
    ]
