"""Every call is an allgather through rank 0, over a Unix socket, and then numpy."""

import os
import tempfile
import time
from functools import reduce
from multiprocessing.connection import Client, Listener
from pathlib import Path
from uuid import uuid4

import ml_dtypes
import numpy as np

from cupy.cuda import runtime

available = True

# In the order of ncclDataType_t and ncclRedOp_t.
_TYPES = [*"i1 u1 i4 u4 i8 u8 f2 f4 f8".split(), ml_dtypes.bfloat16]  # noqa: SIM905
_TYPES += [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
_OPS = [np.add, np.multiply, np.maximum, np.minimum, np.add]
_AVG = 4
_group = None


def get_version():
    return int(os.environ.get("STAND_IN_NCCL", 22705))


def get_unique_id():
    return uuid4().hex.encode()


def groupStart():
    global _group
    _group = []


def groupEnd():
    global _group
    transfers, _group = _group, None
    comm, stream = transfers[0][:2]

    def swap():
        sent = comm._allgather({peer: data for *_, sends, peer, data in transfers if sends})
        for *_, sends, peer, data in transfers:
            if not sends:
                data[:] = sent[peer][comm._rank]

    runtime._streams[stream].append(swap)


def _array(pointer, count, datatype):
    dtype = np.dtype(_TYPES[datatype])
    return runtime._on_device(pointer, count * dtype.itemsize).view(dtype)


def _reduced(terms, op):
    total = reduce(_OPS[op], terms)
    if op != _AVG:
        return total
    if total.dtype.kind in "iu":
        return np.sign(total) * (abs(total.astype(np.int64)) // len(terms))
    return total.astype(np.float64) / len(terms)


class NcclCommunicator:
    def __init__(self, ndev, commId, rank):
        self._size, self._rank = ndev, rank
        path = str(Path(tempfile.gettempdir(), commId.decode()))
        if rank == 0:
            with Listener(path, backlog=ndev) as listener:
                links = [listener.accept() for _ in range(ndev - 1)]
            self._links = sorted(links, key=lambda link: link.recv())
        else:
            self._links = [_connect(path)]
            self._links[0].send(rank)

    def _allgather(self, value):
        if self._rank:
            self._links[0].send(value)
            return self._links[0].recv()
        values = [_copy(value), *(link.recv() for link in self._links)]
        for link in self._links:
            link.send(values)
        return values

    def _enqueue(self, stream, source, target, answer):
        def call():
            terms = self._allgather(source)
            if target is not None:
                target[:] = answer(terms)

        runtime._streams[stream].append(call)

    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
        buffers = (_array(pointer, count, datatype) for pointer in (sendbuf, recvbuf))
        self._enqueue(stream, *buffers, lambda terms: _reduced(terms, op))

    def reduce(self, sendbuf, recvbuf, count, datatype, op, root, stream):
        source = _array(sendbuf, count, datatype)
        target = _array(recvbuf, count, datatype) if self._rank == root else None
        self._enqueue(stream, source, target, lambda terms: _reduced(terms, op))

    def reduceScatter(self, sendbuf, recvbuf, recvcount, datatype, op, stream):
        source = _array(sendbuf, recvcount * self._size, datatype).reshape(self._size, -1)
        target = _array(recvbuf, recvcount, datatype)
        self._enqueue(stream, source, target, lambda terms: _reduced(terms, op)[self._rank])

    def broadcast(self, sendbuff, recvbuff, count, datatype, root, stream):
        buffers = (_array(pointer, count, datatype) for pointer in (sendbuff, recvbuff))
        self._enqueue(stream, *buffers, lambda terms: terms[root])

    def allGather(self, sendbuf, recvbuf, count, datatype, stream):
        target = _array(recvbuf, count * self._size, datatype)
        self._enqueue(stream, _array(sendbuf, count, datatype), target, np.concatenate)

    def send(self, sendbuf, count, datatype, peer, stream):
        _group.append((self, stream, True, peer, _array(sendbuf, count, datatype)))

    def recv(self, recvbuf, count, datatype, peer, stream):
        _group.append((self, stream, False, peer, _array(recvbuf, count, datatype)))

    def check_async_error(self):
        assert all(not link.closed for link in self._links)

    def destroy(self):
        for link in self._links:
            link.close()


def _copy(value):
    return (
        {key: data.copy() for key, data in value.items()} if type(value) is dict else value.copy()
    )


def _connect(path):
    while True:
        try:
            return Client(path)
        except (FileNotFoundError, ConnectionRefusedError):
            time.sleep(0.01)
