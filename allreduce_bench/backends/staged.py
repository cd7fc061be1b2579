"""Running an operation whose buffers are on a GPU, on data that is in the host's memory."""

from allreduce_bench.backends.base import Operation
from allreduce_bench.backends.buffers import rebase_views
from allreduce_bench.devices.arrays import NUMPY, as_integers


class _StagedOperation(Operation):
    def __init__(self, on_gpu: Operation) -> None:
        super().__init__(on_gpu.case, on_gpu.world)
        self._on_gpu, self._library, self.note = on_gpu, on_gpu.array_library, on_gpu.note
        self.outputs = rebase_views(on_gpu.outputs, on_gpu.block, self.block)

    def write(self) -> None:
        self._library.make_current()
        if self.block.size:
            self._library.view(self._on_gpu.block)[:] = self._library.upload(self.block)
            self._library.wait()

    def run(self) -> None:
        self._on_gpu.run()

    def read(self) -> None:
        for output, result in zip(self.outputs, self._on_gpu.outputs, strict=True):
            as_integers(output)[:] = self._library.download(self._library.view(result))

    def close(self) -> None:
        self._on_gpu.close()


def with_host_arrays(operation: Operation) -> Operation:
    """Return the operation with numpy arrays as its inputs and outputs, copying if need be."""
    return operation if operation.array_library is NUMPY else _StagedOperation(operation)
