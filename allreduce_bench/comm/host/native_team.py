"""The collectives of native/collectives.c, as calls in a plan."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from allreduce_bench import native
from allreduce_bench.cases.dtypes import Array
from allreduce_bench.comm.calls import Call
from allreduce_bench.comm.host.window import Window
from allreduce_bench.comm.memory import address
from allreduce_bench.comm.plan import NativePlan, Plan
from allreduce_bench.comm.watch import AWAKE_SECONDS, Patience, Watch

_SPINS = 1000  # some tens of microseconds
_BACKGROUND_AWAKE_SECONDS = 50e-6


class NativeTeam:
    """The ranks of one host, two or more. NumpyTeam has the same methods, for fewer collectives."""

    @staticmethod
    def part_bytes(ranks: int) -> int:
        return native.extension.sizes_for(ranks)[1]

    def __init__(
        self, window: Window, rank: int, members: Sequence[int], watch: Watch, may_spin: bool
    ) -> None:
        size = len(members)
        self.signatures = np.zeros((size, 2), np.uint64)  # after a disagreement
        self._memory = window.memory
        self._team = np.zeros(native.extension.sizes_for(size)[0], np.uint8)
        self.address = team = address(self._team)

        def find_late() -> list[int]:
            return [members[place] for place in native.extension.late_ranks(team)]

        self._patience = Patience(
            lambda _, seconds: watch.await_posts(find_late, seconds),
            _SPINS if may_spin else 0,
            AWAKE_SECONDS,
        )
        start = NativePlan()
        place = (window.parts.shape[1], members.index(rank), size)
        start.c(
            native.extension.init_team, team, self._patience, self._memory, *place, self.signatures
        )
        start.run()

    def wait_in_background(self, is_in_background: bool) -> None:
        """Beside other work, a wait gives up its core sooner."""
        self._patience.awake_seconds = (
            _BACKGROUND_AWAKE_SECONDS if is_in_background else AWAKE_SECONDS
        )

    def add(self, plan: Plan, call: Call, source: Array, result: Array, divisor: int) -> None:
        what, size_bytes = call.signature
        plan.c(
            native.extension.shm_collective, self._team, what, source, result, size_bytes, divisor
        )

    def add_resident(
        self, plan: Plan, call: Call, sources: list[Array], results: list[Array]
    ) -> None:
        """An all-reduce. `sources` and `results` hold every rank's buffer, evenly spaced."""
        add = partial(
            plan.c, native.extension.shm_allreduce_resident, self._team, call.signature[0]
        )
        stride = address(sources[1]) - address(sources[0])
        add(sources[0], results[0], stride, call.size_bytes, call.divisor(len(sources)))
