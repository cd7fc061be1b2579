"""KungFu's asynchronous averaging: each step averages with one random peer, and waits for none."""

import threading
from collections.abc import Sequence

import numpy as np
from mpi4py import MPI

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.world.mpi import wait_without_spinning
from model_bench.keras.replica import flatten, unflatten
from model_bench.keras.runtime import Tensor, flat_view, tf
from model_bench.keras.strategies.base import Context, Strategy, TensorsFor
from model_bench.trainer import Step, StepResult

_REQUEST_TAG, _WEIGHTS_TAG = range(2)


class PairAveraging(Strategy):
    """A thread sends this rank's latest weights to any peer that asks, even during a step."""

    backend = "mpi"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._comm = self.world.require_mpi("pair-averaging").Dup()
        self.replica = context.make_replica()
        self._gradients = self.replica.compile(self.replica.compute_gradients)
        self._update = self.replica.compile(self._average_and_apply)
        self._random = np.random.default_rng([self.settings.seed or 0, self.world.rank])
        self._publish_weights(flatten(self.replica.variables))
        self._responder = threading.Thread(target=self._serve_weights, daemon=True)
        self._responder.start()

    def broadcast_state(self) -> None:
        super().broadcast_state()
        self._publish_weights(flatten(self.replica.variables))
        self.world.barrier()

    def _publish_weights(self, weights: Tensor) -> None:
        # The array is replaced, never modified, so a peer cannot get a mix of two steps.
        self._published = flat_view(weights)

    def _serve_weights(self) -> None:
        """Answer peers' requests until `close` sends a negative rank."""
        requester = np.zeros(1, np.int64)
        while True:
            wait_without_spinning(self._comm.Irecv(requester, MPI.ANY_SOURCE, _REQUEST_TAG))
            if requester[0] < 0:
                return
            self._comm.Send(self._published, int(requester[0]), _WEIGHTS_TAG)

    def _average_and_apply(self, peer_weights: Tensor, gradients: list[Tensor]) -> Tensor:
        variables = self.replica.variables
        for variable, other in zip(variables, unflatten(peer_weights, variables), strict=True):
            variable.assign(0.5 * (variable + other))
        self.replica.apply_gradients(gradients)
        return flatten(variables)

    def step(self, step: Step) -> StepResult:
        rank, size = self.world.rank, self.world.size
        peer = (rank + int(self._random.integers(1, max(2, size)))) % size
        peer_weights, arriving = self._request_weights(peer)
        gradients, result = self._gradients(step.batches[0])
        wait_without_spinning(arriving)
        self._publish_weights(self._update(tf.convert_to_tensor(peer_weights), gradients))
        return result

    def _request_weights(self, peer: int) -> tuple[Array, MPI.Request]:
        """Ask a peer for its weights, and return their buffer and the pending receive."""
        peer_weights = np.empty_like(self._published)
        arriving = self._comm.Irecv(peer_weights, peer, _WEIGHTS_TAG)
        self._comm.Send(np.array([self.world.rank], np.int64), peer, _REQUEST_TAG)
        return peer_weights, arriving

    def send_tensors(self, tensors_for: TensorsFor) -> tuple[list[Tensor], Sequence[int]]:
        world = self.world
        weights, peer = self._published, (world.rank + 1) % world.size
        self._publish_weights(flatten(tensors_for(world.rank)))
        world.barrier()
        peer_weights, arriving = self._request_weights(peer)
        wait_without_spinning(arriving)
        world.sleeping_barrier()
        self._published = weights
        world.barrier()
        return unflatten(tf.convert_to_tensor(peer_weights), self.replica.variables), [peer]

    def finish_interval(self) -> None:
        self.world.sleeping_barrier()

    def close(self) -> None:
        self.world.barrier()
        self._comm.Send(np.array([-1], np.int64), self.world.rank, _REQUEST_TAG)
        self._responder.join()
        self._comm.Free()
