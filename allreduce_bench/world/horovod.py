"""A World over Horovod, for `horovodrun --gloo`, where there is no MPI."""

import pickle

import numpy as np

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.frameworks.loading import load_horovod, load_tensorflow, pin_gpu
from allreduce_bench.host.facts import RankFacts
from allreduce_bench.rendezvous.launchers import Launcher
from allreduce_bench.world.base import T, World
from allreduce_bench.world.progress import Progress


class HorovodWorld(World):
    def __init__(self, launcher: Launcher, facts: RankFacts, progress: Progress) -> None:
        self._tf, self._hvd = load_tensorflow(), load_horovod()
        self._hvd.init()
        pin_gpu(self._hvd.local_rank())
        super().__init__(self._hvd.rank(), self._hvd.size(), launcher, facts, progress)

    def barrier(self) -> None:
        self.count_arrival()
        with self._tf.device("CPU"):
            self._hvd.allreduce(self._tf.constant(0), op=self._hvd.Sum)

    def allgather(self, value: T) -> list[T]:
        self.count_arrival()
        payload = np.frombuffer(pickle.dumps(value), np.uint8)
        with self._tf.device("CPU"):
            lengths = self._hvd.allgather(np.array([payload.size], np.int64)).numpy()
            payloads = self._hvd.allgather(payload).numpy()
        return [pickle.loads(part.data) for part in np.split(payloads, np.cumsum(lengths)[:-1])]

    def broadcast_array(self, values: Array) -> None:
        self.count_arrival()
        with self._tf.device("CPU"):
            values.view(np.uint8)[:] = self._hvd.broadcast(values.view(np.uint8), 0).numpy()

    def close(self) -> None:
        self._hvd.shutdown()
