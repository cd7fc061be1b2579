"""The round that opens a call, in which the ranks find out whether they all made the same one."""

import numpy as np

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.comm.calls import MESSAGE_CODES, Call
from allreduce_bench.comm.errors import Disagreement
from allreduce_bench.comm.messages.allreduce import recursive_doubling
from allreduce_bench.comm.messages.schedule import Schedule
from allreduce_bench.comm.wide import SumMayOverflow

MAX_PAYLOAD_BYTES = 48 << 10
_HEADER_BYTES = 40


def compare_calls(
    s: Schedule, call: Call, terms: Array | None = None, averaged: Array | None = None
) -> Array:
    """Add a round that raises Disagreement on every rank, unless all of them made this call.

    Its messages also carry a small all-reduce of `terms`, whose result is in the returned array. If
    any rank's `averaged` has a float too large for a plain sum, all raise SumMayOverflow.
    """
    code, size_bytes = MESSAGE_CODES.encode(call)
    # The maximum of each over all ranks equals this rank's own only if no rank differs.
    own = s.plan.keep_alive(np.array([code, size_bytes, -code, -size_bytes, 0], np.int64))
    # A rank with another call may send more than this one does.
    longest = np.empty(_HEADER_BYTES + MAX_PAYLOAD_BYTES, np.uint8)
    length = _HEADER_BYTES + (0 if terms is None else terms.nbytes)
    incoming, merged = s.scratch(longest), s.scratch(longest, longest.size)[:length]

    def header(message: Array) -> Array:
        return message[:_HEADER_BYTES].view(np.int64)

    def payload(message: Array) -> Array:
        return message[_HEADER_BYTES:].view(np.uint8 if terms is None else terms.dtype)

    def merge(a: Array, b: Array) -> None:
        s.plan.combine("max", header(a), header(b), header(merged))
        if terms is not None:
            s.combine(payload(a), payload(b), payload(merged))

    s.copy(own, header(merged))
    if averaged is not None:
        s.plan.find_large_value(averaged, s.size, header(merged)[4:])
    if terms is not None:
        s.copy(terms, payload(merged))
    recursive_doubling(s, merged, incoming, merge)
    s.plan.require_equal(own[:4], header(merged)[:4], Disagreement)
    if averaged is not None:
        s.plan.require_equal(own[4:], header(merged)[4:], SumMayOverflow)
    return payload(merged)
