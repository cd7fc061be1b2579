"""Connecting ranks over torch.distributed's Gloo, and explaining why that fails."""

import os
import re
import socket
from contextlib import suppress
from datetime import timedelta
from ipaddress import ip_address
from typing import TYPE_CHECKING, cast

from allreduce_bench.errors import BadInput, first_line
from allreduce_bench.rendezvous.stores import NO_TIMEOUT

if TYPE_CHECKING:
    from torch._C._distributed_c10d import ProcessGroup, Store

_INTERFACES = "GLOO_SOCKET_IFNAME"
_LOST_PEER = re.compile(r"(?:closed|reset) by (?:remote )?peer|Broken pipe|ncclRemoteError")


def new_gloo_group(
    store: "Store", rank: int, size: int, timeout: timedelta = NO_TIMEOUT
) -> "ProcessGroup":
    import torch.distributed as dist

    try:  # Gloo's class has the collectives of a ProcessGroup, which torch's stubs leave out
        return cast(dist.ProcessGroup, dist.ProcessGroupGloo(store, rank, size, timeout))
    except RuntimeError as error:
        raise gloo_connection_error(error) from None


def new_gloo_group_on(
    interface: str, store: "Store", rank: int, size: int, timeout: timedelta
) -> "ProcessGroup":
    """Return a group that connects through one interface, whichever the user has named."""
    before = os.environ.get(_INTERFACES)
    os.environ[_INTERFACES] = interface
    try:
        return new_gloo_group(store, rank, size, timeout)
    finally:
        os.environ.pop(_INTERFACES) if before is None else os.environ.update({_INTERFACES: before})


def count_gloo_interfaces() -> int:
    """Return how many interfaces a new group uses. A message takes number `tag` modulo this."""
    return len(os.environ.get(_INTERFACES, "").strip(",").split(","))


def gloo_connection_error(error: Exception) -> BadInput:
    return BadInput(
        f"Gloo cannot connect the ranks: {first_line(error)}. Name the network interface in "
        "GLOO_SOCKET_IFNAME, and check that no firewall is between the hosts"
    )


def why_gloo_is_unreachable() -> str | None:
    """Return a message if Gloo would listen on loopback, where many systems map the host's name."""
    if os.environ.get(_INTERFACES):
        return None
    host = socket.gethostname()
    with suppress(OSError):
        if not ip_address(socket.getaddrinfo(host, None)[0][4][0]).is_loopback:
            return None
    return (
        f"Gloo would listen on loopback, where no other host can reach it, as {host} resolves to "
        "no other address. Name the network interface in GLOO_SOCKET_IFNAME"
    )


def is_lost_peer(error: Exception) -> bool:
    return isinstance(error, RuntimeError) and bool(_LOST_PEER.search(str(error)))
