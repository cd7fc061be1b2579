"""What the user says of the groups that a trace does not state, with --groups."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from allreduce_bench.cases.collectives import COLLECTIVES
from allreduce_bench.cases.dtypes import choose_dtype
from allreduce_bench.errors import BadInput, choose
from allreduce_bench.replay.traces.calls import CallKind

_ENTRY = re.compile(r"(\w+)(?:/(\w+))?=([1-9][0-9]{0,6})(?::([1-9][0-9]{0,6}))?")


class StatedGroup(NamedTuple):
    """The calls of one collective, perhaps only those of one dtype, ran in groups like these."""

    text: str
    collective: str
    dtype: str | None
    size: int
    stride: int  # the distance between neighbouring ranks of a group


def parse_groups(text: str) -> list[StatedGroup]:
    """Return the entries. Those with a dtype come first, as they override the others."""
    groups = []
    for entry in text.replace(" ", "").split(","):
        if not (found := _ENTRY.fullmatch(entry)):
            raise BadInput(
                f"bad groups {entry!r}. Give COLLECTIVE[/DTYPE]=SIZE[:STRIDE], as in "
                "allreduce=2,allgather=4:2"
            )
        collective, dtype = choose("collective", found[1], COLLECTIVES), found[2]
        sizes = int(found[3]), int(found[4] or 1)
        groups.append(StatedGroup(entry, collective, dtype and choose_dtype(dtype), *sizes))
    return sorted(groups, key=lambda group: not group.dtype)


def group_for(groups: Sequence[StatedGroup], kind: CallKind) -> StatedGroup | None:
    fitting = (group for group in groups if group.collective == kind.collective)
    return next((group for group in fitting if group.dtype in (None, kind.dtype)), None)
