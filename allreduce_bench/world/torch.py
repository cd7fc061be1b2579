"""A World over torch.distributed's Gloo, for torchrun and launchers like it."""

import math
import os
import pickle
import re
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from importlib import import_module
from ipaddress import ip_address
from itertools import count
from typing import Any, Literal, TypeVar
from uuid import uuid4

import numpy as np

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.errors import BadInput, first_line
from allreduce_bench.frameworks.torch import load_torch
from allreduce_bench.host.facts import RankFacts
from allreduce_bench.rendezvous.fresh_store import FreshStore
from allreduce_bench.rendezvous.launchers import Launcher
from allreduce_bench.world.base import Transfer, World
from allreduce_bench.world.progress import Progress

T = TypeVar("T")

# The watchdog ends a job that hangs. Unlike torch's timeouts, it can say who held it up.
PATIENCE = timedelta(days=7)
_DEFAULT_PORT = "29500"  # torchrun's
_LOST_PEER = re.compile(r"(?:closed|reset) by (?:remote )?peer|Broken pipe|ncclRemoteError")


def launchers_store(launcher: Launcher) -> Any:
    """Return an empty part of the store at MASTER_ADDR, once all ranks have come. Collective."""
    store = load_torch().distributed.PrefixStore("allreduce-bench", connect_to_store(launcher))
    start = time.monotonic()
    try:
        fresh = FreshStore(store, launcher.rank, launcher.size)
        while not fresh.is_agreed():
            time.sleep(min(0.5, 0.001 + (time.monotonic() - start) / 8))
    except RuntimeError as error:
        raise _cannot_meet(error) from None
    return fresh.store()


def connect_to_store(launcher: Launcher, timeout: float | None = None) -> Any:
    """Return the store at MASTER_ADDR, which may hold keys from before a restart of the ranks."""
    dist = load_torch().distributed
    os.environ.setdefault("MASTER_PORT", _DEFAULT_PORT)
    if launcher.rank >= launcher.size:
        raise BadInput(
            f"RANK={launcher.rank} is not below WORLD_SIZE={launcher.size}. Count ranks from 0"
        )
    patience = timedelta(seconds=min(timeout or math.inf, PATIENCE.total_seconds()))
    try:
        store, _, _ = next(dist.rendezvous("env://", timeout=patience))
    except (RuntimeError, ValueError) as error:
        raise _cannot_meet(error) from None
    return store


def _cannot_meet(error: Exception) -> BadInput:
    return BadInput(
        f"cannot meet the other ranks at {':'.join(store_address())}: {first_line(error)}. "
        "Check MASTER_ADDR and MASTER_PORT"
    )


def store_address() -> tuple[str, str]:
    return os.environ.get("MASTER_ADDR", ""), os.environ.get("MASTER_PORT", _DEFAULT_PORT)


def new_store(world: World) -> Any:
    """An empty store for the ranks of any World. Collective."""
    dist = load_torch().distributed
    if isinstance(world, TorchWorld):
        return dist.PrefixStore(world.broadcast(uuid4().hex), world.store)
    world.require_resolvable(world.hosts[:1], "torch.distributed")
    host = "127.0.0.1" if world.host_count == 1 else world.hosts[0]
    return serve_store(host, world.rank, world.broadcast)


def new_process_group(world: World, library: str, **options: object) -> Any:
    """torch's default group, or one beside it if there is one already. Collective."""
    dist = load_torch().distributed
    if dist.is_initialized():
        return dist.new_group(backend=library, timeout=PATIENCE)
    place = {"store": new_store(world), "rank": world.rank, "world_size": world.size}
    dist.init_process_group(library, timeout=PATIENCE, **place, **options)
    return dist.group.WORLD


def horovods_store(launcher: Launcher) -> Any:
    """A store for the ranks of `horovodrun --gloo`. They learn where it is from Horovod's own."""
    client, key = import_module("horovod.runner.http.http_client"), ("allreduce-bench", "store")
    place = [os.environ[f"HOROVOD_GLOO_RENDEZVOUS_{part}"] for part in ("ADDR", "PORT")]
    if launcher.rank == 0:
        host = socket.gethostname() if launcher.spans_hosts else "127.0.0.1"
        return serve_store(
            host, 0, lambda port: client.put_data_into_kvstore(*place, *key, (host, port))
        )
    while True:
        with suppress(RuntimeError):  # its answer until rank 0 has put the key
            host, port = client.read_data_from_kvstore(*place, *key)
            break
        time.sleep(0.05)
    return serve_store(host, launcher.rank, lambda _: port)


def serve_store(host: str, rank: int, broadcast: Callable[[int], int]) -> Any:
    """A new store that rank 0 serves from `host`. Collective."""
    dist = load_torch().distributed
    if rank == 0:
        server = dist.TCPStore(host, 0, is_master=True, timeout=PATIENCE, wait_for_workers=False)
        broadcast(server.port)
        return server
    return dist.TCPStore(host, broadcast(0), timeout=PATIENCE)


def new_gloo(store: Any, rank: int, size: int, timeout: timedelta = PATIENCE) -> Any:
    try:
        return load_torch().distributed.ProcessGroupGloo(store, rank, size, timeout)
    except RuntimeError as error:
        raise gloo_refusal(error) from None


def gloo_refusal(error: Exception) -> BadInput:
    return BadInput(
        f"Gloo cannot connect the ranks: {first_line(error)}. Name the network interface in "
        "GLOO_SOCKET_IFNAME, and check that no firewall is between the hosts"
    )


def require_reachable_by_gloo(world: World) -> None:
    """Gloo listens on the address of the host's name, and many systems map that to loopback."""

    def check() -> None:
        if world.host_count > 1 and (problem := why_gloo_is_unreachable()):
            raise BadInput(problem)

    world.run_or_fail_all(check)


def why_gloo_is_unreachable() -> str | None:
    if os.environ.get("GLOO_SOCKET_IFNAME"):
        return None
    host = socket.gethostname()
    with suppress(OSError):
        found = socket.getaddrinfo(host, None)
        if not ip_address(found[0][4][0]).is_loopback:
            return None
    return (
        f"Gloo would listen on loopback, where no other host can reach it, as {host} resolves to "
        "no other address. Name the network interface in GLOO_SOCKET_IFNAME"
    )


def is_lost_peer(error: Exception) -> bool:
    return isinstance(error, RuntimeError) and bool(_LOST_PEER.search(str(error)))


class TorchWorld(World):
    """Has a group of its own, and leaves torch's default group to backends and to users."""

    def __init__(
        self,
        store: Any,
        rank: int,
        size: int,
        launcher: Launcher,
        facts: RankFacts,
        progress: Progress,
        parent: World | None = None,
    ) -> None:
        self._torch = load_torch()
        self._dist = self._torch.distributed
        self.store = store
        self._splits = count()
        self._gloo = new_gloo(self._dist.PrefixStore("world", store), rank, size)
        super().__init__(rank, size, launcher, facts, progress, parent)

    def barrier(self) -> None:
        self.arrive()
        self._gloo.barrier().wait()

    def allgather(self, value: T) -> list[T]:
        self.arrive()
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
        received: T = pickle.loads(payload.data)
        return received

    def broadcast_array(self, values: Array) -> None:
        self.arrive()
        self._gloo.broadcast(self._torch.from_numpy(values.view(np.uint8)), 0).wait()

    def reduce(self, values: Array, op: Literal["max", "sum"]) -> Array:
        self.arrive()
        result, how = np.array(values), getattr(self._dist.ReduceOp, op.upper())
        self._gloo.allreduce(self._torch.from_numpy(result), how).wait()
        return result

    def point_to_point(self, what: str) -> tuple[Transfer, Transfer]:
        gloo, tensor = self._gloo, self._torch.from_numpy
        return (
            lambda values, peer: gloo.send([tensor(values)], peer, 0).wait(),
            lambda values, peer: gloo.recv([tensor(values)], peer, 0).wait(),
        )

    def split(self, color: int | None) -> "TorchWorld | None":
        members = [rank for rank, other in enumerate(self.allgather(color)) if other == color]
        store = self._dist.PrefixStore(f"split {next(self._splits)} {color}", self.store)
        if color is None:
            return None
        place, facts = (members.index(self.rank), len(members)), self.facts[self.rank]
        return TorchWorld(store, *place, self.launcher, facts, self.progress, self)

    def close(self) -> None:
        self.barrier()  # a rank that hangs up early fails the others' last call
        del self._gloo

    def _allgather_array(self, values: Array) -> Array:
        gathered = np.empty((self._gloo.size(), values.size), values.dtype)
        parts = list(self._torch.from_numpy(gathered))
        self._gloo.allgather([parts], [self._torch.from_numpy(values)]).wait()
        return gathered
