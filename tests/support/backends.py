"""Backends with one fault each, for `--backend module:Class`."""

import os
import time
from functools import reduce

import numpy as np

from allreduce_bench import Backend, Operation
from allreduce_bench.backends.base import InsufficientMemory
from allreduce_bench.cases.dtypes import OPS, divide
from allreduce_bench.world import SharedRefusal


class Honest(Backend):
    def prepare(self, case, world):
        backend = self

        class Step(Operation):
            def run(self):
                backend.step(self, world)

        class StepWithCopies(Step):
            def write(self):
                backend.write(self)

            def read(self):
                backend.read(self)

        has_copies = type(self).write is not Honest.write or type(self).read is not Honest.read
        return (StepWithCopies if has_copies else Step)(case, world)

    def write(self, operation):
        pass

    def read(self, operation):
        pass

    def step(self, operation, world):
        case = operation.case
        for source, result in zip(operation.inputs, operation.outputs, strict=True):
            result[:] = reduce(OPS[case.op], world.allgather(source))
            if case.op == "avg":
                divide(result, world.size)


class OneWrongElement(Honest):
    def step(self, operation, world):
        super().step(operation, world)
        if world.rank == 1:
            operation.outputs[-1][-1] += 1


class CorruptsOnNode3(Honest):
    """What node3 sends to other hosts has one wrong element, in groups of enough hosts."""

    min_hosts = 2

    def step(self, operation, world):
        is_faulty = world.hosts[world.rank] == "node3" and world.host_count >= self.min_hosts
        for source, result in zip(operation.inputs, operation.outputs, strict=True):
            sent = source.copy()
            sent[-1] += is_faulty
            result[:] = reduce(OPS[operation.case.op], world.allgather(sent))


class CorruptsOnlyInLargeGroups(CorruptsOnNode3):
    min_hosts = 3


class Cached(Honest):
    """Right the first time, and the same ever after."""

    def step(self, operation, world):
        if not hasattr(operation, "answer"):
            super().step(operation, world)
            operation.answer = operation.outputs[0].copy()
        operation.outputs[0][:] = operation.answer


class RunsOnce(Honest):
    def step(self, operation, world):
        if not hasattr(operation, "has_run"):
            operation.has_run = True
            super().step(operation, world)


class Shifted(Honest):
    def step(self, operation, world):
        super().step(operation, world)
        operation.outputs[0][:] = operation.outputs[0][::-1].copy()


class FirstRunAfterWrite(Honest):
    def write(self, operation):
        operation.is_fresh = True

    def step(self, operation, world):
        if operation.is_fresh:
            super().step(operation, world)
        operation.is_fresh = False


class FirstRunAfterWriteOnADevice(FirstRunAfterWrite):
    """Its result stays where no check can spoil it, and `read` fetches it."""

    def step(self, operation, world):
        was_fresh = operation.is_fresh
        super().step(operation, world)
        if was_fresh:
            operation.on_device = operation.outputs[0].copy()

    def read(self, operation):
        operation.outputs[0][:] = operation.on_device


class OnADevice(Honest):
    """Its `write` copies only the inputs, so nothing ever overwrites its result."""

    dropped_calls = ()

    def step(self, operation, world):
        operation.calls = getattr(operation, "calls", 0) + 1
        if operation.calls not in self.dropped_calls:
            operation.result = reduce(OPS[operation.case.op], world.allgather(operation.inputs[0]))

    def read(self, operation):
        operation.outputs[0][:] = operation.result


class DropsAStepOnADevice(OnADevice):
    dropped_calls = (5,)


class DropsManyCallsOnADevice(OnADevice):
    dropped_calls = range(2, 101)


class WaitsInRead(Honest):
    def step(self, operation, world):
        pass

    def read(self, operation):
        super().step(operation, operation.world)


class WrongEveryTenthCall(Honest):
    def step(self, operation, world):
        super().step(operation, world)
        operation.calls = getattr(operation, "calls", 0) + 1
        if operation.calls % 10 == 3 and world.rank == 0:
            operation.outputs[0][77] += 1


class SkipsAChunkNowAndThen(Honest):
    def step(self, operation, world):
        operation.calls = getattr(operation, "calls", 0) + 1
        chunk = operation.outputs[0].reshape(16, -1)[3]
        before = chunk.copy()
        super().step(operation, world)
        if operation.calls == 5:
            chunk[:] = before


class DropsRank3(Honest):
    def step(self, operation, world):
        terms = world.allgather(operation.inputs[0])
        operation.outputs[0][:] = reduce(OPS[operation.case.op], terms[:3] + terms[4:])


class Lacking(Honest):
    def unsupported(self, case, world):
        return "it lacks it"


class RefusesOverflow(Honest):
    """Sums in place grow with every step, unless the runner sees to it that they do not."""

    def step(self, operation, world):
        super().step(operation, world)
        assert np.isfinite(operation.outputs[0].astype(np.float64)).all()


class RaisesOnRank1(Honest):
    def step(self, operation, world):
        if world.rank == 1:
            raise OSError("the cable is on fire")
        super().step(operation, world)


class StuckOnRank1(Honest):
    def step(self, operation, world):
        if world.rank == 1:
            time.sleep(600)
        # Not through the World, which would count it as a point that rank 1 did not reach.
        world.comm.Allreduce(operation.inputs[0], operation.outputs[0])


class SlowOnRank1(Honest):
    """Rank 1 takes 20 ms more, and rank 0 does not wait for it."""

    def step(self, operation, world):
        super().step(operation, world)
        time.sleep(0.02 * world.rank)


class SleepsAsTold(Honest):
    def step(self, operation, world):
        time.sleep(world.rank * float(os.environ.get("NAP", 0)))
        super().step(operation, world)


class FailsOnThreeRanks(Honest):
    def start(self, world):
        if world.size == 3:
            raise OSError("no third rank")


class WrongBesideRank3(Honest):
    def step(self, operation, world):
        super().step(operation, world)
        if world.job_ranks[world.rank] == 3:
            operation.outputs[0][0] += 1


class NoRoomBesideRank3(Honest):
    def prepare(self, case, world):
        if 3 in world.job_ranks and case.size_bytes > 1024:
            raise InsufficientMemory("it is full")
        return super().prepare(case, world)


class RefusesBesideRank3(Honest):
    def start(self, world):
        if 3 in world.job_ranks:
            raise SharedRefusal("it will not")


class Barrier(Honest):
    def step(self, operation, world):
        world.barrier()
