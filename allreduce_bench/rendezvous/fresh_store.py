"""Agreeing on a part of a key-value store that no earlier attempt at the job has written to."""

from typing import Any
from uuid import uuid4

from allreduce_bench.frameworks.torch import load_torch

_OFFER = "offer"


class FreshStore:
    """Every rank makes one on the same store, and calls `is_agreed` until it is true.

    torchrun keeps its store when it restarts the ranks, and each host counts restarts for itself,
    so no key that is found there can be trusted. Rank 0 offers a random name. Every other rank
    answers the latest offer with a random name of its own, and believes only a reply to that.
    """

    def __init__(self, store: Any, rank: int, size: int) -> None:
        self._store, self._rank, self._size = store, rank, size
        self._own_name = uuid4().hex
        self._offer = "" if rank else self._own_name
        if rank == 0:
            store.set(_OFFER, self._offer)

    def is_agreed(self) -> bool:
        return self._follow() if self._rank else self._lead()

    def store(self) -> Any:
        return load_torch().distributed.PrefixStore(self._offer, self._store)

    def late_ranks(self) -> list[int]:
        """If all have answered the offer, rank 0 of an earlier attempt made it."""
        ranks = range(1, self._size) if self._offer else ()
        return [rank for rank in ranks if not self._store.check([self._answer(rank)])] or [0]

    def _lead(self) -> bool:
        answers = [*map(self._answer, range(1, self._size))]
        if not answers:
            return True
        if not self._store.check(answers):
            return False
        replies = [name.decode() for name in self._store.multi_get(answers)]
        self._store.multi_set(replies, [self._offer] * len(replies))
        return True

    def _follow(self) -> bool:
        if self._store.check([self._own_name]):
            self._offer = self._store.get(self._own_name).decode()
            return True
        if self._store.check([_OFFER]):
            earlier, self._offer = self._offer, self._store.get(_OFFER).decode()
            if self._offer != earlier:
                self._store.set(self._answer(self._rank), self._own_name)
        return False

    def _answer(self, rank: int) -> str:
        return f"answer to {self._offer} from {rank}"
