"""A survey of a job's links on all its ranks: its rails, its meter, and what it could not test."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from allreduce_bench.analysis.links.table import LinkTable, Reading
from allreduce_bench.analysis.links.verdict import LinkStandard
from allreduce_bench.backends.registry import backend_record, require_backend
from allreduce_bench.frameworks.loading import load_torch
from allreduce_bench.measure.gpu_sizes import largest_allreduce
from allreduce_bench.measure.links.fabric_survey import FabricSurvey
from allreduce_bench.measure.links.gpu_rails import find_ports_of_gpus, gpu_rails
from allreduce_bench.measure.links.meters import (
    BackendMeter,
    LinkMeter,
    PinnedMeter,
    PointToPointMeter,
)
from allreduce_bench.measure.links.rail_meter import RailMeter
from allreduce_bench.measure.links.rails import (
    Network,
    Rail,
    is_named,
    network_rail,
    rdma_networks,
    tcp_networks,
    usual_name,
)
from allreduce_bench.measure.links.rounds import Round, count_rounds
from allreduce_bench.results.console import fold_hosts
from allreduce_bench.results.findings import Finding, Strictness
from allreduce_bench.units import MIB, format_bytes, time_left
from allreduce_bench.world import SharedRefusal, World
from allreduce_bench.world.framework_groups import new_store

DEFAULT_LINK_BYTES = 8 * MIB
DEFAULT_GPU_LINK_BYTES = 256 * MIB  # At 8 MiB, NCCL reaches only 70% of a 400 Gbit/s link.
MAX_HOSTS_FOR_ALL_PAIRS = 32
_GLOO = "torch-gloo"


@dataclass(frozen=True)
class SurveyOptions:
    standard: LinkStandard = field(default_factory=LinkStandard)
    backend: str | None = None
    size_bytes: int | None = None
    pairs: str | None = None  # `all` or `sampled`


class LinkSurvey:
    """A survey of the links between hosts, or on one host between ranks. It is collective."""

    def __init__(self, world: World, options: SurveyOptions) -> None:
        self._world, self.standard = world, options.standard
        if options.backend:
            require_backend(options.backend, world)
        self.size_bytes = options.size_bytes or _default_size(options.backend, world)
        if shortfall := world.memory_shortfall(self.size_bytes):
            raise SharedRefusal(f"links {shortfall}. Lower --size")
        senders = world.leaders if world.host_count > 1 else list(range(world.size))
        self._hosts = [world.facts[rank] for rank in senders]
        names = [host.host for host in self._hosts]
        if len(set(names)) < len(names):
            names = [f"{world.hosts[rank]}:{rank}" for rank in senders]
        is_many = len(names) > MAX_HOSTS_FOR_ALL_PAIRS
        self.is_sampled = options.pairs == "sampled" if options.pairs else is_many
        own = "mpi" if world.thread_level else _GLOO
        self.backend = options.backend or own
        self.is_on_gpus = bool(backend_record(self.backend).count_gpus) and world.host_count > 1
        self._networks = self._find_networks()
        whole, is_a_sender = Rail("", names, senders), world.rank in senders
        rails = gpu_rails(world, names) if self.is_on_gpus else [whole]
        self._is_pinned = self._can_pin(options.backend)
        self._pair_meter: LinkMeter
        if self._is_pinned:
            self.backend = _GLOO
            rails = [
                network_rail(*one, self._hosts, whole, bool(self.standard.rails))
                for one in self._networks.items()
            ]
            self._pair_meter = PinnedMeter(world, self.size_bytes, is_a_sender, self._store)
        elif self.backend == own and world.launcher.transport != "horovod":
            self._pair_meter = PointToPointMeter(world, self.size_bytes, is_a_sender)
        else:
            self._pair_meter = BackendMeter(world, self.size_bytes, self.backend)
        self._meter = RailMeter(world, self._pair_meter, rails, self.size_bytes)
        self._rounds_done, self._began = 0, time.monotonic()
        self.fabric: FabricSurvey | None = None  # on rank 0, once there are results

    def describe(self) -> str:
        pairs = "a sample of the pairs" if self.is_sampled else "every pair"
        rails = f" on {', '.join(self._networks)}" if self._is_pinned else ""
        return f"{pairs}, with {format_bytes(self.size_bytes)} messages over {self.backend}{rails}"

    def measure(
        self, say: Callable[[str], None], seed: str, strictness: Strictness = Strictness.NORMAL
    ) -> list[Finding]:
        """Run the survey. Return its findings on rank 0, and none on the others."""
        world, findings = self._world, list[Finding]()
        world.progress.enter("the first round", "links")
        if world.rank:
            self._meter.follow()
        else:
            findings = self._direct(say, seed, strictness)
            self._meter.dismiss()
        problems = (one for own in world.gather(self._pair_meter.findings) for one in own)
        return [*findings, *dict.fromkeys(problems)]

    def _direct(
        self, say: Callable[[str], None], seed: str, strictness: Strictness
    ) -> list[Finding]:
        wants_rdma = not self.standard.rails and any(host.rdma_ports for host in self._hosts)
        hosts = self._world.host_count
        untested = list(bypassed_rdma_findings(self.backend, hosts, wants_rdma, strictness))
        if self._is_pinned:
            untested += self._missing_port_findings()
        if self.is_on_gpus:
            untested += find_ports_of_gpus(self._meter, self._world, self.standard.rails)
        if not (tables := list(map(self._empty_table, self._meter.rails))):
            return untested
        self._began = time.monotonic()
        fabric = self.fabric = FabricSurvey(tables, self.standard, self._measure_rounds, say, seed)
        if self._world.host_count > 1 and not (self.is_on_gpus or self._is_pinned):
            untested += self._name_only_rail(fabric.tables[0])
        judged = [*fabric.verdict().findings(strictness), *fabric.load_findings]
        return [*judged, *untested, *self._meter.stray_findings()]

    def _find_networks(self) -> dict[str, Network]:
        """Return the networks to test. Where MPI has RDMA ports, IP is only for management."""
        wanted = self.standard.rails
        if self._world.host_count == 1 and wanted:
            raise SharedRefusal("--rails names networks between hosts. Drop it, or give more hosts")
        if self._world.host_count == 1 or self.is_on_gpus:
            return {}
        tcp, rdma = tcp_networks(self._hosts), rdma_networks(self._hosts)
        if self.backend == _GLOO:
            rdma = {}
        if not wanted:
            return rdma or (tcp if len(tcp) > 1 else {})
        for name in wanted:
            if not any(is_named(rail, [name]) for rail in tcp | rdma):
                raise SharedRefusal(
                    f"the hosts share no network on {name} that {self.backend} can use. Give "
                    f"--rails some of these: {', '.join(tcp | rdma) or 'none were found'}"
                )
        return {name: ports for name, ports in (tcp | rdma).items() if is_named(name, wanted)}

    def _can_pin(self, backend: str | None) -> bool:
        """Return whether Gloo can take each network in turn. MPI chooses only when it starts."""
        is_tcp = self._networks.keys().isdisjoint(rdma_networks(self._hosts))
        if not (self._networks and is_tcp and backend in (None, _GLOO)):
            return False
        try:
            self._world.run_or_fail_all(load_torch)
            self._store = new_store(self._world)
        except SharedRefusal:
            return False
        return True

    def _empty_table(self, rail: Rail) -> LinkTable:
        table = LinkTable(rail.members, rail.name, self.is_sampled, self.is_on_gpus)
        table.ports = {
            rail.members[at]: port for at, port in rail.ports.items() if port != rail.name
        }
        speeds = (
            self._world.facts[rank].port_gb_s(rail.ports.get(member))
            for member, rank in enumerate(rail.ranks)
        )
        table.speeds_gb_s = {
            name: speed for name, speed in zip(rail.members, speeds, strict=True) if speed
        }
        return table

    def _measure_rounds(self, rounds: Mapping[int, Round]) -> Mapping[int, list[Reading]]:
        share = self._rounds_done / count_rounds(len(self._hosts), self.is_sampled)
        left = time_left(time.monotonic() - self._began, share) if share < 1 else ""
        self._rounds_done += 1
        self._world.progress.enter(f"round {self._rounds_done}", "links", remark=left)
        return self._meter.measure(rounds)

    def _missing_port_findings(self) -> Iterator[Finding]:
        everyone = {host.host for host in self._hosts}
        for rail in self._meter.rails:
            if absent := tuple(rail.members[member] for member in sorted(rail.absent)):
                message = (
                    f"{rail.name} is down, or has no address of its own, on {fold_hosts(absent)}"
                )
                yield Finding("rails", "unknown", message, hosts=absent)
            elif others := everyone.difference(rail.members):
                message = (
                    f"{rail.name} was not tested on {fold_hosts(others)}, where it has no address"
                )
                yield Finding("rails", "warn", message)

    def _name_only_rail(self, table: LinkTable) -> Iterator[Finding]:
        """Name the rail that the library chose by its ports, and report each other network."""
        carriers = self._meter.carriers(self._meter.rails[0])
        table.rail = usual_name(carriers)
        table.ports = {table.names[at]: port for at, port in carriers.items() if port != table.rail}
        for name, ports in self._networks.items():
            if all(carriers.get(host) == port for host, port in ports.items()):
                if self.standard.rails:  # The faster ports were left out on purpose.
                    speeds = {
                        self._hosts[h].host: self._hosts[h].port_gb_s(p) for h, p in ports.items()
                    }
                    table.speeds_gb_s = {host: speed for host, speed in speeds.items() if speed}
                continue
            ways = ", ".join(sorted(set(carriers.values()))) or "no port that we can see"
            message = f"{name} was not tested by itself, as {self.backend} sent through {ways}"
            remedy = "Leave it out of --rails, or let this command start the ranks itself"
            yield Finding("rails", "unknown", message, remedy=remedy, subject=name)


def bypassed_rdma_findings(
    backend: str, hosts: int, has_rdma_ports: bool, strictness: Strictness
) -> Iterator[Finding]:
    """Yield an `unknown` if the hosts have RDMA ports that the survey's backend cannot use."""
    if has_rdma_ports and backend == _GLOO and hosts > 1:
        message = "Gloo measured the links over TCP, not over the hosts' RDMA ports"
        remedy = "Use --backend torch-nccl, or start it with mpirun"
        tolerated = strictness.tolerates(optional=True)
        yield Finding(
            "links", "unknown", message, remedy=remedy, subject="RDMA", tolerated=tolerated
        )


def _default_size(backend: str | None, world: World) -> int:
    if not backend:
        return DEFAULT_LINK_BYTES
    return largest_allreduce(backend, world, DEFAULT_LINK_BYTES, DEFAULT_GPU_LINK_BYTES)
