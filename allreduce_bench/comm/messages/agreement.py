"""The round that opens a call, in which the ranks find out whether they made the same one."""

import numpy as np

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.comm.calls import Call
from allreduce_bench.comm.messages.allreduce import recursive_doubling
from allreduce_bench.comm.messages.schedule import Schedule
from allreduce_bench.comm.plan import DISAGREED, MAY_OVERFLOW

MOST_CARRIED_BYTES = 48 << 10
_HEADER_BYTES = 40


def agree(
    s: Schedule, call: Call, terms: Array | None = None, averaged: Array | None = None
) -> Array | None:
    """Ends the plan with a Disagreement, on every rank, unless all have this call.

    A small all-reduce rides along: the reduction of `terms` is returned. If any rank's
    `averaged` has a float too large for a plain sum, the plan ends with SumMayOverflow on all.
    """
    what, size_bytes = call.signature
    # The largest of each over all ranks is this rank's own only if no rank differs.
    own = s.plan.own(np.array([what, size_bytes, -what, -size_bytes, 0], np.int64))
    # A rank with another call may send more than this one does.
    longest = np.empty(_HEADER_BYTES + MOST_CARRIED_BYTES, np.uint8)
    incoming = s.scratch(longest)
    held = s.scratch(longest, longest.size)[
        : _HEADER_BYTES + (0 if terms is None else terms.nbytes)
    ]

    def header(message: Array) -> Array:
        return message[:_HEADER_BYTES].view(np.int64)

    def load(message: Array) -> Array:
        return message[_HEADER_BYTES:].view(np.uint8 if terms is None else terms.dtype)

    def merge(a: Array, b: Array) -> None:
        s.plan.combine("max", header(a), header(b), header(held))
        if terms is not None:
            s.combine(load(a), load(b), load(held))

    s.copy(own, header(held))
    if averaged is not None:
        s.plan.find_large_value(averaged, s.size, header(held)[4:])
    if terms is not None:
        s.copy(terms, load(held))
    recursive_doubling(s, held, incoming, merge)
    s.plan.require_equal(own[:4], header(held)[:4], DISAGREED)
    if averaged is not None:
        s.plan.require_equal(own[4:], header(held)[4:], MAY_OVERFLOW)
    return None if terms is None else load(held)
