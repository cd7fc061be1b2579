"""Timing calls from Python, as the product times its own: the median step of the slowest rank."""

import time

import numpy as np

_SECONDS = 0.15


def median_us(call, barrier, slowest):
    """`slowest` takes an array, and returns the elementwise maximum over the ranks."""

    def take(steps):
        seconds = np.empty(steps)
        for step in range(steps):
            barrier()
            start = time.perf_counter()
            call()
            seconds[step] = time.perf_counter() - start
        return float(np.median(slowest(seconds)))

    return take(int(np.clip(_SECONDS / take(9), 5, 5000))) * 1e6
