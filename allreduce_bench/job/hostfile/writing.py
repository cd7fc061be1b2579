"""Writing a hostfile in one launcher's dialect."""

from collections.abc import Callable, Iterable, Sequence

from allreduce_bench.errors import BadInput
from allreduce_bench.job.hostfile.entries import Host
from allreduce_bench.units import counted


def _format_for_open_mpi(host: Host) -> str:
    limit = f" max_slots={host.max_slots}" if host.max_slots else ""
    return f"{host.login} slots={host.slots}{limit}" + (f" port={host.port}" if host.port else "")


def _format_for_mpich(host: Host) -> str:
    _check_dialect_supports(host, "MPICH", supports_user=True)
    return f"{host.name}:{host.slots}" + (f" user={host.user}" if host.user else "")


def _format_for_horovod(host: Host) -> str:
    _check_dialect_supports(host, "Horovod", supports_user=False)
    return f"{host.name} slots={host.slots}"


def _check_dialect_supports(host: Host, dialect: str, supports_user: bool) -> None:
    if host.port:
        detail = "a port"
    elif host.user and not supports_user:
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
    "openmpi": _format_for_open_mpi,
    "mpich": _format_for_mpich,
    "horovod": _format_for_horovod,
}


def format_hostfile(hosts: Iterable[Host], dialect: str) -> str:
    return "".join(DIALECTS[dialect](host) + "\n" for host in hosts)


def warn_of_max_slots(hosts: Iterable[Host], why: str, warn: Callable[[str], None]) -> None:
    """Warn that `max_slots=` is being dropped, if any of the hosts has it."""
    if limited := [host for host in hosts if host.max_slots]:
        warn(f"max_slots= is dropped for {name_hosts_briefly(limited)}, because {why}")


def name_hosts_briefly(hosts: Sequence[Host]) -> str:
    if len(hosts) < 3:
        return " and ".join(host.name for host in hosts)
    return f"{hosts[0].name} and {counted(len(hosts) - 1, 'other host')}"
