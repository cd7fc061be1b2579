"""What a real job communicated, from its trace."""

from allreduce_bench.replay.traces.calls import Call, Kind, Trace
from allreduce_bench.replay.traces.reading import read_trace

__all__ = ["Call", "Kind", "Trace", "read_trace"]
