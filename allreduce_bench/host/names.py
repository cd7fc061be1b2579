"""The one name that a host has in every line and file: Slurm's, else the hostfile's, else its own.

Only under that name can it be drained, or found in the user's own lists.
"""

import json
import os
import socket
import zlib
from base64 import b64decode, b64encode
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from ipaddress import ip_address

import psutil

from allreduce_bench.host.variables import HOST_NAMES

_SLURM_NAME = "SLURMD_NODENAME"


@cache
def own_host_name() -> str:
    """Return the name by which the scheduler or the user knows this host."""
    # MPICH's launcher copies its own host's variables to every rank.
    inherited = None if "MPI_LOCALNRANKS" in os.environ else os.environ.get(_SLURM_NAME)
    return _name_from_slurmstepd() or _listed_name() or inherited or socket.gethostname()


def _name_from_slurmstepd() -> str | None:
    """Return the node's name that Slurm gave the task which this process descends from."""
    if _SLURM_NAME not in os.environ:
        return None
    with suppress(psutil.Error):
        task = psutil.Process()
        for parent in task.parents():
            if parent.name().startswith("slurmstepd"):
                return task.environ().get(_SLURM_NAME)
            task = parent
    return None


def _listed_name() -> str | None:
    """Return the one name in the launching process's list that stands for this host."""
    if not (packed := os.environ.get(HOST_NAMES)):
        return None
    listed: dict[str, list[str]] = json.loads(zlib.decompress(b64decode(packed)))
    hostname = socket.gethostname().lower()
    addresses = {one.address for own in psutil.net_if_addrs().values() for one in own}
    tests = (
        lambda name, aliases: hostname in (name.lower(), *aliases),
        lambda name, aliases: not addresses.isdisjoint(aliases),
        lambda name, aliases: name.lower().partition(".")[0] == hostname.partition(".")[0],
    )
    for test in tests:
        if len(found := [name for name, aliases in listed.items() if test(name, aliases)]) == 1:
            return found[0]
    return None


@cache
def naming_variable(names: tuple[str, ...]) -> dict[str, str]:
    """Return the variable from which each rank learns which of these names is its host's.

    With no names, the ranks are on this host, and take its name.
    """
    if names:
        with ThreadPoolExecutor(32) as pool:
            listed = dict(zip(names, pool.map(_addresses_of, names), strict=True))
    else:
        listed = {own_host_name(): [socket.gethostname().lower()]}
    return {HOST_NAMES: b64encode(zlib.compress(json.dumps(listed).encode())).decode()}


def _addresses_of(name: str) -> list[str]:
    """Return the addresses that a name resolves to, other than loopback, which every host has."""
    addresses: Iterable[str] = ()
    with suppress(OSError, UnicodeError):
        addresses = {str(found[4][0]) for found in socket.getaddrinfo(name, None)}
    return sorted(address for address in addresses if not ip_address(address).is_loopback)
