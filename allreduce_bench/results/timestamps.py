"""When rows were measured."""

from datetime import datetime, timezone

from allreduce_bench.results.rows import Row

# Runs that are further apart than this are not of one night's work.
SESSION_SECONDS = 6 * 3600


def when(timestamp: str | None) -> datetime | None:
    """None for a cell that is empty, or that a spreadsheet has rewritten."""
    try:
        found = datetime.fromisoformat(str(timestamp).replace("Z", "+00:00"))
    except ValueError:
        return None
    return found.replace(tzinfo=found.tzinfo or timezone.utc).astimezone(timezone.utc)


def by_time(row: Row) -> float:
    """A key to sort by. Rows with no time, which older releases wrote, come first."""
    found = when(getattr(row, "timestamp", None))
    return found.timestamp() if found else 0.0
