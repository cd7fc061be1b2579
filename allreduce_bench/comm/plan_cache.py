"""Caching plans, which are built once for a kind of call and rebound to each call's arrays."""

from collections.abc import Callable, Sequence

import numpy as np

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.comm.arguments import CheckedCall
from allreduce_bench.comm.plan import NativePlan, Plan
from allreduce_bench.comm.router import Router

_MAX_CACHED_BYTES = 64 << 20
_BYTES_PER_CALL = 1 << 10  # in the plan's list and its table


class PlanCache:
    def __init__(self, router: Router) -> None:
        self._router = router
        self._plans: dict[object, tuple[Plan, Callable[[Sequence[Array]], None]]] = {}
        self._cached_bytes = 0

    def plan_for(self, checked: CheckedCall, is_wide_mean: bool) -> Plan:
        """Return a plan for this call and its arrays. Only a NativePlan can be cached."""
        call, source, result, counts = checked
        if counts:  # They usually change with every call.
            plan = self._router.new_plan()
            self._router.add_alltoallv(plan, call, source, result, counts)
            return plan
        is_in_place = np.may_share_memory(source, result)
        arrays = [max(source, result, key=len)] if is_in_place else [source, result]
        key = (call, is_in_place, is_wide_mean)
        if key in self._plans:
            plan, rebind = self._plans[key]
            rebind(arrays)
            return plan
        plan = self._router.new_plan()
        add = self._router.add_wide_mean if is_wide_mean else self._router.add_call
        add(plan, call, source, result)
        if isinstance(plan, NativePlan):
            size = len(plan) * _BYTES_PER_CALL + sum(array.nbytes for array in plan.temporaries)
            self._cached_bytes += size
            if self._cached_bytes > _MAX_CACHED_BYTES:
                self._plans, self._cached_bytes = {}, size
            self._plans[key] = plan, plan.make_rebinder(arrays)
        return plan
