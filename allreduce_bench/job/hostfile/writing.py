"""Hostfiles as each launcher takes them."""

from collections.abc import Callable, Iterable, Sequence

from allreduce_bench.errors import BadInput
from allreduce_bench.job.hostfile.entries import Host
from allreduce_bench.units import counted


def _openmpi_line(host: Host) -> str:
    limit = f" max_slots={host.max_slots}" if host.max_slots else ""
    return f"{host.login} slots={host.slots}{limit}" + (f" port={host.port}" if host.port else "")


def _mpich_line(host: Host) -> str:
    _check_fits(host, "MPICH", takes_user=True)
    return f"{host.name}:{host.slots}" + (f" user={host.user}" if host.user else "")


def _horovod_line(host: Host) -> str:
    _check_fits(host, "Horovod", takes_user=False)
    return f"{host.name} slots={host.slots}"


def _check_fits(host: Host, dialect: str, takes_user: bool) -> None:
    if host.port:
        detail = "a port"
    elif host.user and not takes_user:
        detail = "a user"
    elif ":" in host.name:
        detail = "an IPv6 address"
    else:
        return
    raise BadInput(
        f"{host.name} has {detail}, which {dialect}'s hostfiles cannot hold. Move it to a "
        "Host entry in ~/.ssh/config"
    )


DIALECTS: dict[str, Callable[[Host], str]] = {
    "openmpi": _openmpi_line,
    "mpich": _mpich_line,
    "horovod": _horovod_line,
}


def format_hostfile(hosts: Iterable[Host], dialect: str) -> str:
    return "".join(DIALECTS[dialect](host) + "\n" for host in hosts)


def warn_of_lost_limits(hosts: Iterable[Host], why: str, warn: Callable[[str], None]) -> None:
    if limited := [host for host in hosts if host.max_slots]:
        warn(f"max_slots= is dropped for {some_hosts(limited)}, as {why}")


def some_hosts(hosts: Sequence[Host]) -> str:
    if len(hosts) < 3:
        return " and ".join(host.name for host in hosts)
    return f"{hosts[0].name} and {counted(len(hosts) - 1, 'other host')}"
