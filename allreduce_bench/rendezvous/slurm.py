"""Where the tasks of an srun meet when there is no MPI to bring them together."""

import os
import re
import socket
import subprocess
from contextlib import suppress
from functools import cache

# Below the ports that the kernel hands out, and apart from Slurm's own.
_FIRST_PORT, _PORT_COUNT = 20_000, 9_000


@cache
def step_address() -> tuple[str, str]:
    """Return the address of the step's first node, and a port that belongs to this step."""
    first = re.match(r"(?:\[[^\]]*\]|[^,])*", os.environ.get("SLURM_STEP_NODELIST", ""))
    node = re.sub(r"\[(\d+)[^\]]*\]", r"\1", first[0] if first else "")
    job, step = (int(os.environ.get(name, 0)) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
    port = _FIRST_PORT + (101 * job + step) % _PORT_COUNT
    is_one_node = os.environ.get("SLURM_STEP_NUM_NODES") == "1"
    return "127.0.0.1" if is_one_node else _address_of(node), str(port)


def _address_of(node: str) -> str:
    """Return a name that resolves. Slurm is asked only if need be, since every task would ask."""
    with suppress(OSError):
        found = {info[4][0] for info in socket.getaddrinfo(node, None)}
        if not all(str(address).startswith("127.") or address == "::1" for address in found):
            return node
    with suppress(OSError):
        shown = subprocess.run(["scontrol", "show", "node", node], capture_output=True, text=True)
        if address := re.search(r"\bNodeAddr=(\S+)", shown.stdout):
            return address[1]
    return node
