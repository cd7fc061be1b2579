"""DeepSpeed's shared-memory all-reduce as a backend, so that it is timed from C and checked."""

import ctypes
import os
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path

import numpy as np

from allreduce_bench import Backend
from allreduce_bench.backends.planned import PlannedOperation

KERNELS = (
    "_Z26symmetric_naive_all_reducePcN3c1010ScalarTypeEmm",
    "_Z24distributed_naive_reducePcN3c1010ScalarTypeEmm",
)


def address_of(library, name):
    return ctypes.cast(getattr(library, name), ctypes.c_void_p).value


class DeepSpeed(Backend):
    can_rotate = True

    def start(self, world):
        import_module("torch")
        (built,) = Path(sys.prefix, "built").rglob("*.so")
        sys.path.append(str(built.parent))
        name = f"allreduce-bench-{world.broadcast(os.getpid())}"
        os.environ.update(LOCAL_SIZE=str(world.size), MASTER_ADDR=name)
        import_module(built.stem).initialize(world.size, world.rank)
        world.barrier()
        for left_behind in Path("/dev/shm").glob(f"deepspeed_*_{name}_*_{world.rank}"):
            left_behind.unlink()
        with tempfile.TemporaryDirectory() as folder:
            source, shim = Path(__file__).with_name("deepspeed_call.c"), f"{folder}/call.so"
            subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", shim], check=True)
            call = address_of(ctypes.CDLL(shim), "allreduce_float32")
        self._functions = [call, *(address_of(ctypes.CDLL(built), name) for name in KERNELS)]

    def unsupported(self, case, world):
        kind = (case.collective.name, case.op, case.dtype, case.in_place)
        return None if kind == ("allreduce", "sum", np.float32, True) else "only float32 in place"

    def prepare(self, case, world):
        functions = self._functions

        class Step(PlannedOperation):
            def build(self, plan):
                for values in self.inputs:
                    plan.c(*functions, values, values.nbytes)

        step = Step(case, world)
        step.make_plan()
        return step
