"""The nccl+cpu backend: NCCL inside each host and the cpu backend between hosts, as in KungFu."""

from dataclasses import replace

from allreduce_bench.backends.base import Operation
from allreduce_bench.backends.cpu import CpuBackend
from allreduce_bench.backends.nccl.backend import DeviceOperation, NcclBackend
from allreduce_bench.backends.nccl.communicator import NcclCommunicator
from allreduce_bench.backends.nccl.library import DATATYPES, OPS
from allreduce_bench.cases.case import Case
from allreduce_bench.cases.collectives import ALLREDUCE
from allreduce_bench.cases.dtypes import is_fp8
from allreduce_bench.comm.memory import address
from allreduce_bench.comm.plan import new_plan
from allreduce_bench.devices.arrays import ArrayLibrary
from allreduce_bench.world import World


class NcclCpuBackend(NcclBackend):
    memory_factor = 0.5  # a host's first rank holds one copy of the result
    can_rotate = can_overlap = has_graphs_and_registration = False

    def start(self, world: World) -> None:
        self._host, self._leaders = world.split_by_host()
        super().start(world)
        self._cpu = CpuBackend()
        if self._leaders:
            self._cpu.start(self._leaders)

    def _peers(self, world: World) -> World:
        return self._host

    def unsupported(self, case: Case, world: World) -> str | None:
        if is_fp8(case.dtype):
            return "nccl+cpu has no fp8"
        return None if case.collective is ALLREDUCE else "nccl+cpu has only allreduce"

    def prepare(self, case: Case, world: World) -> "HierarchicalOperation":
        operation = HierarchicalOperation(case, world, self.communicator, self._arrays)
        # One host has nothing to send, unless the sum must be divided.
        if self._leaders and (self._leaders.size > 1 or case.op == "avg"):
            summed = replace(case, op=operation.op, in_place=True)
            operation.set_inter_host_step(self._cpu.prepare(summed, self._leaders))
        return operation

    def stop(self) -> None:
        super().stop()
        if self._leaders:
            self._cpu.stop()
            self._leaders.close()
        self._host.close()


class HierarchicalOperation(DeviceOperation):
    """An all-reduce that reduces to each host's first GPU, then between hosts, and broadcasts."""

    def __init__(
        self, case: Case, world: World, communicator: NcclCommunicator, arrays: ArrayLibrary
    ) -> None:
        super().__init__(case, world, communicator, arrays)
        # A mean of the hosts' means would be wrong for uneven hosts.
        self.op = "sum" if case.op == "avg" else case.op
        if case.op == "avg":
            self.note = "avg emulated as a sum, then a division on the CPU"
        self._between_hosts: Operation | None = None
        self._division = new_plan()
        self._tensors = [
            (address(source), address(result), result.size)
            for source, result in zip(self.inputs, self.outputs, strict=True)
        ]

    def set_inter_host_step(self, between_hosts: Operation) -> None:
        """Set the CPU all-reduce that this rank, its host's first, runs with the other hosts."""
        self._between_hosts = between_hosts
        self.algorithm = between_hosts.algorithm
        for total in between_hosts.outputs:
            self._division.divide(total, self.case.divisor(self.world.size))

    def run(self) -> None:
        self.run_on(self._tensors)

    def run_on(self, tensors: list[tuple[int, int, int]]) -> None:
        """Run one step on tensors given as (source address, result address, element count)."""
        nccl, datatype = self.communicator, DATATYPES[self.case.dtype.name]
        for source, result, count in tensors:
            nccl.enqueue("ncclReduce", source, result, count, datatype, OPS[self.op], 0)
        if self._between_hosts:
            staged = list(zip(self._between_hosts.inputs, tensors, strict=True))
            nccl.wait()  # A copy to ordinary pages would block, and never learn of an error.
            for values, (_, result, _) in staged:
                nccl.stream.enqueue_download(address(values), result, values.nbytes)
            nccl.wait()
            self._between_hosts.run()
            self._division.run()
            for values, (_, result, _) in staged:
                nccl.stream.enqueue_upload(result, address(values), values.nbytes)
        for _, result, count in tensors:
            nccl.enqueue("ncclBroadcast", result, result, count, datatype, 0)
        nccl.wait()

    def close(self) -> None:
        if self._between_hosts:
            self._between_hosts.close()
        super().close()
