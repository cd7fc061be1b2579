"""The counts of an all-to-all in which each pair of ranks has its own."""

from typing import NamedTuple

import numpy as np

from allreduce_bench.cases.dtypes import Array

_ODD_CONSTANTS = np.array([0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9], np.uint64)


class Counts(NamedTuple):
    """The bytes that one rank sends to each rank, and those that it expects from each."""

    sent: Array
    received: Array

    def starts(self) -> Array:
        """Return, for the input and for the output, each chunk's offset and then the total."""
        starts = np.zeros((2, len(self.sent) + 1), np.int64)
        np.cumsum(self, axis=1, out=starts[:, 1:])
        return starts

    def checksum(self, rank: int) -> int:
        """Return a number whose sum over all ranks is 0, modulo 2^64, only if their counts agree.

        A sender adds a hash of each pair and its count, and the receiver takes its own away.
        """
        peers = np.arange(len(self.sent))
        pairs = np.array([rank * peers.size + peers, peers * peers.size + rank], np.uint64)
        keys = (pairs * _ODD_CONSTANTS[0] + np.array(self, np.uint64)) * _ODD_CONSTANTS[1]
        keys = (keys ^ keys >> np.uint64(31)) * _ODD_CONSTANTS[0]
        added, taken = (keys ^ keys >> np.uint64(29)).sum(axis=1).tolist()
        return int(added - taken) % (1 << 64)
