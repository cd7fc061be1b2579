"""Reading a call from the arguments of one event in a PyTorch profile."""

import math
import re
from collections.abc import Sequence
from typing import Any

from allreduce_bench.replay.traces.calls import Splits, TracedCall, new_call, with_splits

ONE_CHUNK = -1  # As a group size: the call's size is one rank's chunk, and its group is unknown.


def call_from_shapes(args: dict[str, Any], collective: str) -> TracedCall | None:
    """Return an annotation's call from the shapes of its inputs, or None if it has none."""
    if collective == "barrier":
        return new_call(collective, "", 0, None)
    if not args.get("Input Dims"):
        return None
    call = new_call(collective, args["Input type"][0], count_elements(args["Input Dims"]), None)
    if collective in ("allgather", "gather"):
        return call._replace(kind=call.kind._replace(group_size=ONE_CHUNK))
    return call


def call_from_symmetric_memory(
    name: str, args: dict[str, Any], collective: str
) -> TracedCall | None:
    """Return the call of a `symm_mem` operator, or None if it has no shapes."""
    if not (dims := args.get("Input Dims")):
        return None
    place = int("_copy" in name)  # Those take a staging buffer first, and then their input.
    call = call_from_shapes(
        {"Input Dims": dims[place], "Input type": args["Input type"]}, collective
    )
    if not (call and collective in ("allgather", "reduce_scatter") and name.endswith("_out")):
        return call
    fewer, more = sorted((call.elements, count_elements(dims[-1])))
    return new_call(collective, args["Input type"][0], more, more // fewer) if fewer else call


def call_from_name(arguments: str, collective: str) -> TracedCall:
    """Return a call of our own backend, from the arguments in its annotation's name."""
    dtype, count, ranks, *lists = arguments.split()
    call = new_call(collective, dtype, int(count), int(ranks))
    splits = [tuple(map(int, listed.split(","))) for listed in lists]
    return with_splits(call, Splits(*splits)) if splits else call


def read_splits(lists: Sequence[object], totals: Sequence[int], ranks: int | None) -> Splits | None:
    """Return the splits in elements, or None if they are not all there.

    The lists count rows, and an empty one means even chunks. PyTorch cuts a long one with `...`.
    """
    rows = [[*map(int, re.findall(r"\d+", str(listed)))] for listed in lists]
    ranks = any(rows) and (ranks or max(map(len, rows)))
    rows = [own or [1] * ranks for own in rows]
    if not ranks or any("..." in str(one) for one in lists) or {*map(len, rows)} != {ranks}:
        return None
    sides = [
        tuple(row * total // max(1, sum(own)) for row in own)
        for own, total in zip(rows, totals, strict=True)
    ]
    return Splits(*sides) if [*map(sum, sides)] == [*totals] else None


def count_elements(dims: Any) -> int:
    """Return the number of elements in a shape, or in a list of shapes."""
    if dims and isinstance(dims[0], list):
        return sum(map(count_elements, dims))
    if not all(isinstance(side, int) for side in dims):
        raise TypeError(dims)
    return int(math.prod(dims))
