"""Parameter servers: workers push gradients to them over MPI, and pull the new weights."""

import statistics
from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
from mpi4py import MPI

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.world import SharedRefusal
from allreduce_bench.world.mpi import wait_without_spinning
from model_bench.keras.feeds import Batch
from model_bench.keras.replica import flatten, make_optimizer, optimizer_slots
from model_bench.keras.runtime import Tensor, flat_view, keras, tf
from model_bench.keras.strategies.base import Context, Strategy, TensorsFor
from model_bench.keras.strategies.sharding import shard_variables
from model_bench.trainer import Step, StepResult

# A small notice goes before each large message, so the receiver can sleep until then.
_NOTICE, _DATA = range(2)
_DONE = -1


class ParameterServers(Strategy):
    """The last --num-ps ranks are servers. Each holds its shard as one flat variable."""

    backend = "mpi"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._comm = self.world.require_mpi("a parameter server").Dup()
        self.replica = context.make_replica()
        self.workers = self.world.size - self.settings.num_ps
        self._servers = range(self.workers, self.world.size)
        split = not self.settings.no_split_var
        self._shards = shard_variables(self.replica.counts, len(self._servers), split)
        if not all(self._shards):
            raise SharedRefusal(
                f"the model has too few variables for {len(self._servers)} servers. Lower --num-ps"
            )
        self._sizes = [sum(piece.stop - piece.start for piece in shard) for shard in self._shards]
        self._versions = np.zeros((len(self._servers), 1), np.int64)  # updates of each shard
        self._is_server = self.world.rank in self._servers
        if self._is_server:
            self.own_workers = []
            self._index = self._servers.index(self.world.rank)  # among the servers
            self._variable = keras.Variable(np.zeros(self._sizes[self._index], np.float32))
            self._optimizer = make_optimizer(self.settings)
            self._optimizer.build([self._variable])
            self._apply = self.replica.compile(
                lambda g: self._optimizer.apply([g], [self._variable])
            )
        self._compute_shards = self.replica.compile(self._sharded_gradients)
        self._load_weights = self.replica.compile(
            lambda shards: self._assign_shards(self.replica.variables, shards)
        )

    @abstractmethod
    def on_push(self, worker: int, gradient: Array, lag: int) -> None:
        """On a server, handle a gradient computed `lag` updates ago with `update` and `reply`."""

    def update(self, gradient: Array) -> None:
        """Apply a gradient to this server's shard."""
        self._apply(tf.convert_to_tensor(gradient))
        self._versions[self._index] += 1

    def reply(self, workers: Sequence[int]) -> None:
        """Send this server's shard and its version to these workers."""
        weights = flat_view(tf.convert_to_tensor(self._variable))
        messages = ((self._versions[self._index], _NOTICE), (weights, _DATA))
        sends = [self._comm.Isend(data, to, tag) for to in workers for data, tag in messages]
        MPI.Request.Waitall(sends)

    def broadcast_state(self) -> None:
        super().broadcast_state()
        self._versions[:] = 0
        if self._is_server:
            self._optimizer.iterations.assign(self.replica.optimizer.iterations.numpy())
            wholes = [self.replica.variables, *optimizer_slots(self.replica.optimizer)]
            shards = [[self._variable], *optimizer_slots(self._optimizer)]
            for (own,), whole in zip(shards, wholes, strict=True):
                own.assign(self._to_shards(whole)[self._index])

    def step(self, step: Step) -> StepResult:
        shards, result = self._compute_shards(step.batches[0])
        self._push_and_pull([flat_view(shard) for shard in shards])
        return result

    def send_tensors(self, tensors_for: TensorsFor) -> tuple[list[Tensor], Sequence[int]]:
        """Push the tensors to servers that add them to zeros, and so pull back their sum."""
        state = self.snapshot()
        if self._is_server:
            self._variable.assign(tf.zeros_like(self._variable))
            apply, self._apply = self._apply, self._variable.assign_add
            self.finish_interval()
            self._apply = apply
        else:
            self._push_and_pull([*map(flat_view, self._to_shards(tensors_for(self.world.rank)))])
            self.finish_interval()
        pulled = [variable.numpy() for variable in self.replica.variables]
        self.restore(state)
        self.broadcast_state()
        return pulled, [] if self._is_server else range(self.workers)

    def finish_interval(self) -> None:
        if self._is_server:
            self._serve()
        else:
            self._push_and_pull(None)

    def gather_state(self) -> None:
        steps, own = None, []
        if self._is_server:
            steps = self._optimizer.iterations.numpy()
            own = [slot.numpy() for (slot,) in optimizer_slots(self._optimizer)]
        per_server = self.world.gather((steps, own))[self.workers :]
        if self.world.rank == 0:
            self.replica.optimizer.iterations.assign(per_server[0][0])
            for kind, slots in enumerate(optimizer_slots(self.replica.optimizer)):
                self._assign_shards(slots, [shards[kind] for _, shards in per_server])

    def close(self) -> None:
        self._comm.Free()

    def _serve(self) -> None:
        """Handle pushes until every worker has finished the interval."""
        notice, done = np.zeros(2, np.int64), 0
        gradient = np.empty(self._sizes[self._index], np.float32)
        while done < self.workers:
            wait_without_spinning(self._comm.Irecv(notice, MPI.ANY_SOURCE, _NOTICE))
            self.world.progress.heartbeat()
            worker, version = map(int, notice)
            if version == _DONE:
                done += 1
            else:
                self._comm.Recv(gradient, worker, _DATA)
                self.on_push(worker, gradient, int(self._versions[self._index, 0]) - version)
        self.reply(range(self.workers))

    def _push_and_pull(self, gradients: list[Array] | None) -> None:
        """Push a gradient to each server and load the replies. None ends the interval."""
        comm, own_rank = self._comm, self.world.rank
        notices = np.array([[own_rank, v if gradients else _DONE] for (v,) in self._versions])
        weights = [np.empty(size, np.float32) for size in self._sizes]
        # Receives come first: a server that is replying must never wait for our sends.
        servers = list(enumerate(self._servers))
        replies = [comm.Irecv(self._versions[i], rank, _NOTICE) for i, rank in servers]
        pulls = [comm.Irecv(weights[i], rank, _DATA) for i, rank in servers]
        sends = [comm.Isend(notices[i], rank, _NOTICE) for i, rank in servers]
        if gradients:
            sends += [comm.Isend(gradients[i], rank, _DATA) for i, rank in servers]
        MPI.Request.Waitall(sends)
        wait_without_spinning(replies[0])
        MPI.Request.Waitall(replies + pulls)
        self._load_weights([tf.convert_to_tensor(shard) for shard in weights])

    def _sharded_gradients(self, batch: Batch) -> tuple[list[Tensor], StepResult]:
        gradients, result = self.replica.compute_gradients(batch)
        return self._to_shards(gradients), result

    def _to_shards(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Return one flat tensor per server, from one tensor per variable."""
        flat = [flatten([tensor]) for tensor in tensors]
        return [flatten([flat[i][start:stop] for i, start, stop in one]) for one in self._shards]

    def _assign_shards(self, variables: Sequence[Tensor], shards: Sequence[Tensor]) -> None:
        parts: list[list[Tensor]] = [[] for _ in variables]
        for pieces, shard in zip(self._shards, shards, strict=True):
            lengths = [piece.stop - piece.start for piece in pieces]
            for piece, part in zip(pieces, tf.split(shard, lengths), strict=True):
                parts[piece.variable].append(part)
        for variable, slices in zip(variables, parts, strict=True):
            variable.assign(tf.reshape(flatten(slices, variable.dtype), variable.shape))


class SyncServers(ParameterServers):
    """Servers that wait for every worker's gradient, and apply the sum."""

    sums_gradients = True
    _pushes = 0

    def on_push(self, worker: int, gradient: Array, lag: int) -> None:
        if self._pushes == 0:
            self._total = gradient.copy()
        else:
            self._total += gradient
        self._pushes = (self._pushes + 1) % self.workers
        if self._pushes == 0:
            self.update(self._total)
            self.reply(range(self.workers))


class AsyncServers(ParameterServers):
    """Servers that apply each gradient as it arrives."""

    def finish_interval(self) -> None:
        self._lags: list[int] = []
        super().finish_interval()

    def on_push(self, worker: int, gradient: Array, lag: int) -> None:
        self._lags.append(lag)
        self.update(gradient)
        self.reply([worker])

    def staleness(self) -> float | None:
        lags = [lag for server in self.world.allgather(self._lags) for lag in server]
        return statistics.fmean(lags) if lags else None
