"""A World over torch.distributed's Gloo, for torchrun and launchers like it."""

import pickle
from itertools import count
from typing import Literal, cast

import numpy as np
import torch
from torch._C._distributed_c10d import PrefixStore, ReduceOp, Store

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.host.facts import RankFacts
from allreduce_bench.rendezvous.gloo import new_gloo_group
from allreduce_bench.rendezvous.launchers import Launcher
from allreduce_bench.world.base import SendOrReceive, T, World
from allreduce_bench.world.progress import Progress


class TorchWorld(World):
    """A World with its own Gloo group. It leaves torch's default group to backends and users."""

    store: Store

    def __init__(
        self,
        store: Store,
        rank: int,
        size: int,
        launcher: Launcher,
        facts: RankFacts,
        progress: Progress,
        parent: World | None = None,
    ) -> None:
        self.store, self._splits = store, count()
        self._gloo = new_gloo_group(PrefixStore("world", store), rank, size)
        super().__init__(rank, size, launcher, facts, progress, parent)

    def barrier(self) -> None:
        self.count_arrival()
        self._gloo.barrier().wait()

    def allgather(self, value: T) -> list[T]:
        self.count_arrival()
        payload = np.frombuffer(pickle.dumps(value), np.uint8)
        lengths = self._allgather_array(np.array([payload.size])).reshape(-1)
        payloads = self._allgather_array(np.pad(payload, (0, lengths.max() - payload.size)))
        return [pickle.loads(part.data) for part in payloads]  # pickle ignores the padding

    def broadcast(self, value: T) -> T:
        payload = np.frombuffer(bytearray(pickle.dumps(value)), np.uint8)
        length = np.array([payload.size])
        self.broadcast_array(length)
        if self.rank:
            payload = np.empty(length[0], np.uint8)
        self.broadcast_array(payload)
        return cast(T, pickle.loads(payload.data))

    def broadcast_array(self, values: Array) -> None:
        self.count_arrival()
        self._gloo.broadcast(torch.from_numpy(values.view(np.uint8)), 0).wait()

    def reduce(self, values: Array, op: Literal["max", "sum"]) -> Array:
        self.count_arrival()
        result = np.array(values)
        self._gloo.allreduce(torch.from_numpy(result), getattr(ReduceOp, op.upper())).wait()
        return result

    def point_to_point(self, what: str) -> tuple[SendOrReceive, SendOrReceive]:
        return (
            lambda values, peer: self._gloo.send([torch.from_numpy(values)], peer, 0).wait(),
            lambda values, peer: self._gloo.recv([torch.from_numpy(values)], peer, 0).wait(),
        )

    def split(self, color: int | None) -> "TorchWorld | None":
        members = [rank for rank, other in enumerate(self.allgather(color)) if other == color]
        store = PrefixStore(f"split {next(self._splits)} {color}", self.store)
        if color is None:
            return None
        rank, facts = members.index(self.rank), self.facts[self.rank]
        return TorchWorld(store, rank, len(members), self.launcher, facts, self.progress, self)

    def close(self) -> None:
        self.barrier()  # a rank that disconnects early fails the others' last call
        del self._gloo

    def _allgather_array(self, values: Array) -> Array:
        gathered = np.empty((self._gloo.size(), values.size), values.dtype)
        parts = list(torch.from_numpy(gathered))
        self._gloo.allgather([parts], [torch.from_numpy(values)]).wait()
        return gathered
