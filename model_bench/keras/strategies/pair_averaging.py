"""KungFu's asynchronous averaging: each step averages with one random peer, and waits for none."""

import threading
from collections.abc import Sequence

import numpy as np
from mpi4py import MPI

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.world.mpi import wait_asleep
from model_bench.keras.feeds import Batch
from model_bench.keras.framework import Tensor, flat_view, tf
from model_bench.keras.replica import Outcome, flatten, unflatten
from model_bench.keras.strategies.base import Context, Strategy, TensorsOf

_ASK, _WEIGHTS = range(2)


class PairAveraging(Strategy):
    """A thread hands this rank's latest weights to whoever asks, however slow its own step is."""

    backend = "mpi"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._comm = self.world.require_mpi("pair-averaging").Dup()
        self.replica = context.make_replica()
        self._gradients = self.replica.compile(self.replica.gradients)
        self._update = self.replica.compile(self._average_and_apply)
        self._random = np.random.default_rng([self.settings.seed or 0, self.world.rank])
        self._publish(flatten(self.replica.variables))
        self._responder = threading.Thread(target=self._respond, daemon=True)
        self._responder.start()

    def synchronise(self) -> None:
        super().synchronise()
        self._publish(flatten(self.replica.variables))
        self.world.barrier()

    def _publish(self, weights: Tensor) -> None:
        # Replaced, never changed, so a peer cannot get half of one step and half of the next.
        self._published = flat_view(weights)

    def _respond(self) -> None:
        asker = np.zeros(1, np.int64)
        while True:
            wait_asleep(self._comm.Irecv(asker, MPI.ANY_SOURCE, _ASK))
            if asker[0] < 0:
                return
            self._comm.Send(self._published, int(asker[0]), _WEIGHTS)

    def _average_and_apply(self, theirs: Tensor, gradients: list[Tensor]) -> Tensor:
        variables = self.replica.variables
        for variable, other in zip(variables, unflatten(theirs, variables), strict=True):
            variable.assign(0.5 * (variable + other))
        self.replica.apply(gradients)
        return flatten(variables)

    def step(self, batches: list[Batch]) -> Outcome:
        rank, size = self.world.rank, self.world.size
        peer = (rank + int(self._random.integers(1, max(2, size)))) % size
        theirs, arriving = self._ask(peer)
        gradients, outcome = self._gradients(batches[0])
        wait_asleep(arriving)
        self._publish(self._update(tf.convert_to_tensor(theirs), gradients))
        return outcome

    def _ask(self, peer: int) -> tuple[Array, MPI.Request]:
        theirs = np.empty_like(self._published)
        arriving = self._comm.Irecv(theirs, peer, _WEIGHTS)
        self._comm.Send(np.array([self.world.rank], np.int64), peer, _ASK)
        return theirs, arriving

    def send(self, tensors_of: TensorsOf) -> tuple[list[Tensor], Sequence[int]]:
        world = self.world
        weights, peer = self._published, (world.rank + 1) % world.size
        self._publish(flatten(tensors_of(world.rank)))
        world.barrier()
        theirs, arriving = self._ask(peer)
        wait_asleep(arriving)
        world.sleeping_barrier()
        self._published = weights
        world.barrier()
        return unflatten(tf.convert_to_tensor(theirs), self.replica.variables), [peer]

    def finish(self) -> None:
        self.world.sleeping_barrier()

    def close(self) -> None:
        self.world.barrier()
        self._comm.Send(np.array([-1], np.int64), self.world.rank, _ASK)
        self._responder.join()
        self._comm.Free()
