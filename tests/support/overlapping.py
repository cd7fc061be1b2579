"""Backends whose overlap is known. Their collective is an honest all-reduce, made slow."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from allreduce_bench import Backend, Operation

SECONDS = 0.03


class InTheWait(Operation):
    def run(self):
        self.start()
        self.wait()

    def start(self):
        pass

    def wait(self):
        self.take_time()
        self.reduce()

    def take_time(self):
        time.sleep(SECONDS)

    def reduce(self):
        self.outputs[0][:] = sum(self.world.allgather(self.inputs[0]))


class ByItself(InTheWait):
    def __init__(self, case, world):
        super().__init__(case, world)
        self._thread = ThreadPoolExecutor(1)

    def start(self):
        self._started = self._thread.submit(self.take_time)

    def wait(self):
        self._started.result()
        self.reduce()

    def close(self):
        self._thread.shutdown()


class HalfByItself(ByItself):
    def take_time(self):
        time.sleep(SECONDS / 2)

    def wait(self):
        super().wait()
        self.take_time()


class OnTheComputesCore(ByItself):
    """Its thread needs a fixed time on the one core that the rank has."""

    def __init__(self, case, world):
        self._cores = os.sched_getaffinity(0)
        os.sched_setaffinity(0, [sorted(self._cores)[world.rank % len(self._cores)]])
        super().__init__(case, world)

    def take_time(self):
        values, end = np.ones(1 << 16), time.thread_time() + 4 * SECONDS  # many time slices
        while time.thread_time() < end:
            np.sqrt(values, out=values)

    def close(self):
        super().close()
        os.sched_setaffinity(0, self._cores)


class WrongBesideCompute(ByItself):
    def wait(self):
        super().wait()
        self.outputs[0][-1] += self.compute.seconds[-1:].sum() > SECONDS / 4


def _backend(operation):
    class Planted(Backend):
        can_overlap = True

        def prepare(self, case, world):
            return operation(case, world)

    return Planted


AdvancesInTheWait, AdvancesByItself, AdvancesHalfway, TakesTheCore, Corrupts = map(
    _backend, (InTheWait, ByItself, HalfByItself, OnTheComputesCore, WrongBesideCompute)
)
