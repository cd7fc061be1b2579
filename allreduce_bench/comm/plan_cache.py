"""Plans that are built once for a kind of call, and pointed at each call's arrays."""

from collections.abc import Callable, Sequence

import numpy as np

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.comm.arguments import Checked
from allreduce_bench.comm.plan import NativePlan, Plan
from allreduce_bench.comm.router import Router

_MOST_KEPT_BYTES = 64 << 20
_BYTES_PER_CALL = 1 << 10  # in the plan's list and its table


class PlanCache:
    def __init__(self, router: Router) -> None:
        self._router = router
        self._plans: dict[object, tuple[Plan, Callable[[Sequence[Array]], None]]] = {}
        self._kept_bytes = 0

    def plan_for(self, checked: Checked, is_wide_mean: bool) -> Plan:
        call, source, result = checked
        is_in_place = np.may_share_memory(source, result)
        arrays = [max(source, result, key=len)] if is_in_place else [source, result]
        key = (call, is_in_place, is_wide_mean)
        if key in self._plans:
            plan, move = self._plans[key]
            move(arrays)
            return plan
        plan = self._router.new_plan()
        add = self._router.add_wide_mean if is_wide_mean else self._router.add
        add(plan, call, source, result)
        if isinstance(plan, NativePlan):
            size = len(plan) * _BYTES_PER_CALL + sum(array.nbytes for array in plan.temporaries)
            self._kept_bytes += size
            if self._kept_bytes > _MOST_KEPT_BYTES:
                self._plans, self._kept_bytes = {}, size
            self._plans[key] = plan, plan.mover(arrays)
        return plan
