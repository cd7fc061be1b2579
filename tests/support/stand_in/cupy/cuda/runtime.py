import ctypes
import os
from collections import deque

import numpy as np

streamNonBlocking = 1
memcpyHostToDevice = 1
memcpyDeviceToHost = 2

_NOT_READY = 600
_NO_DEVICE = 100
_MEMORY = 4 << 30  # The pool of --rotate grows with the processor's cache.
_SPACING = 1 << 40
_blocks = {}
_streams = {}
_device = None


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"CUDA error {status}")
        self.status = status


def getDeviceCount():
    count = int(os.environ.get("STAND_IN_GPUS", 8))
    if not count:
        raise CUDARuntimeError(_NO_DEVICE)
    return count


def setDevice(device):
    global _device
    assert 0 <= device < getDeviceCount()
    _device = device


def deviceGetPCIBusId(device):
    return f"0000:{device:02x}:00.0"


def getDeviceProperties(device):
    return {"name": b"Stand-in", "major": 9}


def memGetInfo():
    return _MEMORY - sum(block.size for block in _blocks.values()), _MEMORY


def malloc(size):
    assert _device is not None and size <= memGetInfo()[0]
    pointer = max(_blocks, default=1 << 56) + _SPACING
    _blocks[pointer] = np.full(size, 0xA5, np.uint8)
    return pointer


def free(ptr):
    del _blocks[ptr]


def streamCreateWithFlags(flags):
    stream = max(_streams, default=0) + 1
    _streams[stream] = deque()
    return stream


def streamDestroy(stream):
    assert not _streams.pop(stream), "work was left on the stream"


def streamQuery(stream):
    if not _streams[stream]:
        return 0
    _streams[stream].popleft()()
    return _NOT_READY


def memcpyAsync(dst, src, size, kind, stream):
    to, from_ = (_on_device, _on_host) if kind == memcpyHostToDevice else (_on_host, _on_device)
    _streams[stream].append(lambda: np.copyto(to(dst, size), from_(src, size)))


def _on_host(pointer, size):
    return np.frombuffer((ctypes.c_char * size).from_address(pointer), np.uint8)


def _on_device(pointer, size):
    offset = pointer % _SPACING
    block = _blocks[pointer - offset]
    assert offset + size <= block.size, "out of bounds"
    return block[offset : offset + size]
