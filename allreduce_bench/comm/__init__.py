"""The collectives of the `cpu` backend, for the caller's own arrays."""

from allreduce_bench.comm.communicator import Communicator
from allreduce_bench.comm.errors import CommunicatorError, Disagreement

__all__ = ["Communicator", "CommunicatorError", "Disagreement"]
