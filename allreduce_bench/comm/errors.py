"""What a communicator raises, beside ValueError for a rank's own bad arguments."""

from collections.abc import Sequence

_MOST_NAMED = 8


class CommunicatorError(RuntimeError):
    """A rank has gone, timed out or been interrupted, or the communicator is closed."""


class Disagreement(CommunicatorError):
    """The ranks made different calls. No array has changed, and the communicator still works."""


def ranks_in_words(ranks: Sequence[int]) -> str:
    named = ", ".join(map(str, ranks[:_MOST_NAMED]))
    more = f" and {len(ranks) - _MOST_NAMED} more" if len(ranks) > _MOST_NAMED else ""
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {named}{more}"
