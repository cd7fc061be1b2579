"""The errors of a communicator. A rank's own bad arguments raise ValueError instead."""

from collections.abc import Sequence

_MAX_LISTED = 8


class CommunicatorError(RuntimeError):
    """A rank has ended, timed out or been interrupted, or the communicator is closed."""


class Disagreement(CommunicatorError):
    """The ranks made different calls. No array has changed, and the communicator still works."""


class CountsDiffer(Disagreement):
    """The ranks of an alltoallv agree on the call, but one expects what another does not send."""


def format_ranks(ranks: Sequence[int]) -> str:
    """Return text such as "rank 3" or "ranks 0, 1", with a long list cut short."""
    listed = ", ".join(map(str, ranks[:_MAX_LISTED]))
    more = f" and {len(ranks) - _MAX_LISTED} more" if len(ranks) > _MAX_LISTED else ""
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {listed}{more}"
