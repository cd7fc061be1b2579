"""What the synchronous and asynchronous parameter servers share: all but when to apply."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
from mpi4py import MPI

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.world import SharedRefusal
from allreduce_bench.world.mpi import wait_asleep
from model_bench.keras.feeds import Batch
from model_bench.keras.framework import Tensor, flat_view, keras, tf
from model_bench.keras.replica import Outcome, flatten, make_optimizer, slots_of
from model_bench.keras.strategies.base import Context, Strategy, TensorsOf
from model_bench.keras.strategies.sharding import place

# A small notice goes before each large message, so the receiver can sleep until then.
_NOTICE, _DATA = range(2)
_DONE = -1


class ParameterServers(Strategy):
    """The last `--num-ps` ranks serve. Each holds its shard as one flat variable."""

    backend = "mpi"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._comm = self.world.require_mpi("a parameter server").Dup()
        self.replica = context.make_replica()
        self.workers = self.world.size - self.settings.num_ps
        self._servers = range(self.workers, self.world.size)
        self._shards = place(
            self.replica.counts, len(self._servers), not self.settings.no_split_var
        )
        if not all(self._shards):
            raise SharedRefusal(
                f"the model has too few variables for {len(self._servers)} servers. Lower --num-ps"
            )
        self._sizes = [sum(piece.stop - piece.start for piece in shard) for shard in self._shards]
        self._versions = np.zeros((len(self._servers), 1), np.int64)
        self._is_server = self.world.rank in self._servers
        if self._is_server:
            self.own_workers = []
            self._own = self._servers.index(self.world.rank)
            self._variable = keras.Variable(np.zeros(self._sizes[self._own], np.float32))
            self._optimizer = make_optimizer(self.settings)
            self._optimizer.build([self._variable])
            self._apply = self.replica.compile(
                lambda g: self._optimizer.apply([g], [self._variable])
            )
        self._compute = self.replica.compile(self._sharded_gradients)
        self._take = self.replica.compile(
            lambda shards: self._assign(self.replica.variables, shards)
        )

    @abstractmethod
    def on_push(self, worker: int, gradient: Array, lag: int) -> None:
        """On a server: handle a gradient computed `lag` updates ago, with `update` and `reply`."""

    def update(self, gradient: Array) -> None:
        self._apply(tf.convert_to_tensor(gradient))
        self._versions[self._own] += 1

    def reply(self, workers: Sequence[int]) -> None:
        weights, version = (
            flat_view(tf.convert_to_tensor(self._variable)),
            self._versions[self._own],
        )
        messages = ((version, _NOTICE), (weights, _DATA))
        MPI.Request.Waitall(
            [self._comm.Isend(data, to, tag) for to in workers for data, tag in messages]
        )

    def synchronise(self) -> None:
        super().synchronise()
        self._versions[:] = 0
        if self._is_server:
            self._optimizer.iterations.assign(self.replica.optimizer.iterations.numpy())
            wholes = [self.replica.variables, *slots_of(self.replica.optimizer)]
            for (own,), whole in zip(
                [[self._variable], *slots_of(self._optimizer)], wholes, strict=True
            ):
                own.assign(self._cut(whole)[self._own])

    def step(self, batches: list[Batch]) -> Outcome:
        shards, outcome = self._compute(batches[0])
        self._push_and_pull([flat_view(shard) for shard in shards])
        return outcome

    def send(self, tensors_of: TensorsOf) -> tuple[list[Tensor], Sequence[int]]:
        """With servers that add what is pushed to zeros, the weights pulled are the sum."""
        state = self.replica.snapshot()
        if self._is_server:
            self._variable.assign(tf.zeros_like(self._variable))
            apply, self._apply = self._apply, self._variable.assign_add
            self.finish()
            self._apply = apply
        else:
            self._push_and_pull([*map(flat_view, self._cut(tensors_of(self.world.rank)))])
            self.finish()
        pulled = [variable.numpy() for variable in self.replica.variables]
        self.replica.restore(state)
        self.synchronise()
        return pulled, [] if self._is_server else range(self.workers)

    def finish(self) -> None:
        if self._is_server:
            self._serve()
        else:
            self._push_and_pull(None)

    def collect(self) -> None:
        own = [slot.numpy() for (slot,) in slots_of(self._optimizer)] if self._is_server else []
        steps = self._optimizer.iterations.numpy() if self._is_server else None
        held = self.world.gather((steps, own))[self.workers :]
        if self.world.rank == 0:
            self.replica.optimizer.iterations.assign(held[0][0])
            for kind, slots in enumerate(slots_of(self.replica.optimizer)):
                self._assign(slots, [shards[kind] for _, shards in held])

    def close(self) -> None:
        self._comm.Free()

    def _serve(self) -> None:
        notice, done = np.zeros(2, np.int64), 0
        gradient = np.empty(self._sizes[self._own], np.float32)
        while done < self.workers:
            wait_asleep(self._comm.Irecv(notice, MPI.ANY_SOURCE, _NOTICE))
            self.world.progress.beat()
            worker, version = map(int, notice)
            if version == _DONE:
                done += 1
            else:
                self._comm.Recv(gradient, worker, _DATA)
                self.on_push(worker, gradient, int(self._versions[self._own, 0]) - version)
        self.reply(range(self.workers))

    def _push_and_pull(self, gradients: list[Array] | None) -> None:
        """With no gradients, say that the interval is over, and pull the final weights."""
        comm = self._comm
        notices = np.array(
            [[self.world.rank, v if gradients else _DONE] for (v,) in self._versions]
        )
        weights = [np.empty(size, np.float32) for size in self._sizes]
        # Receives come first: a server that is replying must never wait for our sends.
        replies = [
            comm.Irecv(self._versions[i], server, _NOTICE) for i, server in enumerate(self._servers)
        ]
        pulls = [comm.Irecv(weights[i], server, _DATA) for i, server in enumerate(self._servers)]
        sends = [comm.Isend(notices[i], server, _NOTICE) for i, server in enumerate(self._servers)]
        sends += [
            comm.Isend(part, to, _DATA)
            for part, to in zip(gradients or (), self._servers, strict=False)
        ]
        MPI.Request.Waitall(sends)
        wait_asleep(replies[0])
        MPI.Request.Waitall(replies + pulls)
        self._take([tf.convert_to_tensor(shard) for shard in weights])

    def _sharded_gradients(self, batch: Batch) -> tuple[list[Tensor], Outcome]:
        gradients, outcome = self.replica.gradients(batch)
        return self._cut(gradients), outcome

    def _cut(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        flat = [flatten([tensor]) for tensor in tensors]
        return [
            flatten([flat[index][start:stop] for index, start, stop in shard])
            for shard in self._shards
        ]

    def _assign(self, variables: Sequence[Tensor], shards: Sequence[Tensor]) -> None:
        parts: list[list[Tensor]] = [[] for _ in variables]
        for pieces, shard in zip(self._shards, shards, strict=True):
            lengths = [piece.stop - piece.start for piece in pieces]
            for piece, part in zip(pieces, tf.split(shard, lengths), strict=True):
                parts[piece.variable].append(part)
        for variable, slices in zip(variables, parts, strict=True):
            variable.assign(tf.reshape(flatten(slices, variable.dtype), variable.shape))
