"""A program whose ranks each send a byte to every other, and print whose byte has not arrived."""

import json
import os
import sys
import time

from allreduce_bench.frameworks.mpi_library import start_mpi
from allreduce_bench.host.names import own_host_name
from allreduce_bench.host.settings import keep_open_mpi_off_dead_ports

REPORT_MARK = "@unheard@"


def main(seconds: float) -> None:
    """Report once all have been heard from, or after `seconds`. No send or receive blocks."""
    keep_open_mpi_off_dead_ports()
    comm = start_mpi("single")
    peers = [peer for peer in range(comm.size) if peer != comm.rank]
    awaited = {peer: comm.Irecv(bytearray(1), peer) for peer in peers}
    greeting = b"!"
    sends = [comm.Isend(greeting, peer) for peer in peers]
    deadline: float | None = time.monotonic() + seconds
    while True:  # until the launching process ends the job: others may still need this rank
        awaited = {peer: request for peer, request in awaited.items() if not request.Test()}
        sends = [request for request in sends if not request.Test()]
        if deadline and (not awaited or time.monotonic() > deadline):
            report = {"rank": comm.rank, "host": own_host_name(), "unheard": [*awaited]}
            os.write(1, f"{REPORT_MARK}{json.dumps(report)}\n".encode())
            deadline = None
        time.sleep(0.01)


if __name__ == "__main__":
    main(float(sys.argv[1]))
