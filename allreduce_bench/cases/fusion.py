"""Ways of packing many tensors into fewer buffers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Fusion:
    """A way of packing. `amount` is bytes for `buckets` and `small`, and buffers for `packs`."""

    kind: Literal["none", "all", "buckets", "packs", "small"] = "none"
    amount: int = 0

    def __str__(self) -> str:
        return f"{self.kind}:{self.amount}" if self.amount else self.kind

    def apply(self, counts: Sequence[int], itemsize: int) -> tuple[int, ...]:
        """Return the element counts of the buffers that hold tensors of `counts` elements."""
        if self.kind == "all":
            return (sum(counts),)
        if self.kind == "buckets":
            groups = buckets([count * itemsize for count in counts], self.amount)
            return tuple(sum(counts[index] for index in group) for group in groups)
        if self.kind == "packs":
            packs = min(self.amount, sum(counts))
            size, extra = divmod(sum(counts), packs)
            return (size,) * (packs - 1) + (size + extra,)
        if self.kind == "small":
            large = tuple(count for count in counts if count * itemsize > self.amount)
            packed = sum(counts) - sum(large)
            return (packed, *large) if packed else large
        return tuple(counts)


def buckets(sizes: Sequence[int], limit: int) -> list[list[int]]:
    """Group adjacent indices into buckets of up to `limit` bytes. A larger tensor goes alone."""
    groups: list[list[int]] = []
    filled = 0
    for index, size in enumerate(sizes):
        if not groups or filled + size > limit:
            groups.append([])
            filled = 0
        groups[-1].append(index)
        filled += size
    return groups
