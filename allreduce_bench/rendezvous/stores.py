"""The key-value stores through which ranks find each other when there is no MPI."""

import math
import os
import socket
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING
from uuid import uuid4

from allreduce_bench.errors import BadInput, first_line
from allreduce_bench.frameworks.loading import load_torch
from allreduce_bench.rendezvous.launchers import Launcher
from allreduce_bench.rendezvous.process import OnWait, poll_until
from allreduce_bench.rendezvous.slurm import step_address

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store

# torch needs some timeout. Our own deadlines come first, as they can name the rank that is late.
NO_TIMEOUT = timedelta(days=7)
_DEFAULT_PORT = "29500"  # torchrun's
_OFFER_KEY = "offer"


def master_address() -> tuple[str, str]:
    """Return the host and port of MASTER_ADDR, or under a plain srun those of its first task."""
    if "MASTER_ADDR" not in os.environ and "SLURM_STEP_NODELIST" in os.environ:
        host, port = step_address()
        return host, os.environ.get("MASTER_PORT", port)
    return os.environ.get("MASTER_ADDR", ""), os.environ.get("MASTER_PORT", _DEFAULT_PORT)


def master_store_error(error: Exception) -> BadInput:
    return BadInput(
        f"cannot meet the other ranks at {':'.join(master_address())}: {first_line(error)}. "
        "Check MASTER_ADDR and MASTER_PORT"
    )


def connect_to_master_store(launcher: Launcher, timeout: float | None = None) -> "Store":
    """Return the store at MASTER_ADDR, which may hold keys from before a restart of the ranks."""
    load_torch()
    import torch.distributed as dist

    host, port = master_address()
    if launcher.rank >= launcher.size:
        raise BadInput(
            f"RANK={launcher.rank} is not below WORLD_SIZE={launcher.size}. Count ranks from 0"
        )
    limit = timedelta(seconds=min(timeout or math.inf, NO_TIMEOUT.total_seconds()))
    try:
        url = f"tcp://{f'[{host}]' if ':' in host else host}:{port}"
        meeting = dist.rendezvous(url, launcher.rank, launcher.size, timeout=limit)  # type: ignore[attr-defined]
        store: Store = next(meeting)[0]
    except (RuntimeError, ValueError) as error:
        raise master_store_error(error) from None
    return store


def new_tcp_store(rank: int, spans_hosts: bool, broadcast: Callable[[str], str]) -> "Store":
    """Return an empty store that rank 0 serves. `broadcast` tells all its address. Collective."""
    load_torch()
    from torch._C._distributed_c10d import TCPStore

    if rank == 0:
        host = socket.gethostname() if spans_hosts else "127.0.0.1"
        server = TCPStore(host, 0, is_master=True, timeout=NO_TIMEOUT, wait_for_workers=False)
        broadcast(f"{host}:{server.port}")
        return server
    host, _, port = broadcast("").rpartition(":")
    return TCPStore(host, int(port), timeout=NO_TIMEOUT)


def with_prefix(prefix: str, store: "Store") -> "Store":
    from torch._C._distributed_c10d import PrefixStore

    return PrefixStore(prefix, store)


class FreshPrefix:
    """A handshake that gives the ranks a key prefix which no earlier attempt at the job has used.

    torchrun keeps its store when it restarts the ranks, and each host counts restarts for itself,
    so no key that is found there can be trusted. Rank 0 offers a random prefix. Every other rank
    answers the latest offer with a random token, and trusts only rank 0's reply to that token.
    """

    def __init__(self, store: "Store", rank: int, size: int) -> None:
        self._store, self._rank, self._size = store, rank, size
        self._token = uuid4().hex
        self._offer = "" if rank else self._token
        if rank == 0:
            store.set(_OFFER_KEY, self._offer)

    def agree(self, on_wait: OnWait | None = None, max_pause: float = 0.05) -> "Store":
        """Return the store under the agreed prefix. The arguments are those of `poll_until`."""
        step = self._answer_or_read_reply if self._rank else self._reply_if_all_answered
        poll_until(step, on_wait, max_pause)
        return with_prefix(self._offer, self._store)

    def late_ranks(self) -> list[int]:
        """Return the ranks that have not answered. If all have, the offer is old, and 0 is late."""
        ranks = range(1, self._size) if self._offer else ()
        return [rank for rank in ranks if not self._store.check([self._answer_key(rank)])] or [0]

    def _reply_if_all_answered(self) -> bool:
        keys = [*map(self._answer_key, range(1, self._size))]
        if not keys:
            return True
        if not self._store.check(keys):
            return False
        tokens = [token.decode() for token in self._store.multi_get(keys)]
        self._store.multi_set(tokens, [self._offer] * len(tokens))  # type: ignore[attr-defined]
        return True

    def _answer_or_read_reply(self) -> bool:
        if self._store.check([self._token]):
            self._offer = self._store.get(self._token).decode()
            return True
        if self._store.check([_OFFER_KEY]):
            earlier, self._offer = self._offer, self._store.get(_OFFER_KEY).decode()
            if self._offer != earlier:
                self._store.set(self._answer_key(self._rank), self._token)
        return False

    def _answer_key(self, rank: int) -> str:
        return f"answer to {self._offer} from {rank}"


class HorovodStore:
    """One scope of the store that `horovodrun --gloo` serves."""

    def __init__(self, scope: str) -> None:
        from horovod.runner.http import http_client

        host, port = (os.environ[f"HOROVOD_GLOO_RENDEZVOUS_{part}"] for part in ("ADDR", "PORT"))
        self._client, self._location = http_client, (host, port, scope)

    def set(self, key: str, text: str) -> None:
        self._client.put_data_into_kvstore(*self._location, key, text)

    def get_if_set(self, key: str) -> str | None:
        try:
            return str(self._client.read_data_from_kvstore(*self._location, key))
        except RuntimeError:  # also raised for a key that is not there yet
            return None

    def broadcast(self, rank: int, text: str) -> str:
        """Return rank 0's text on every rank. Each scope can be used for this once."""
        if rank == 0:
            self.set("broadcast", text)
        return poll_until(lambda: self.get_if_set("broadcast"))
