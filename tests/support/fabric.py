"""Made-up fabrics: tables of given rates, and a simulated one that a survey can measure."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from allreduce_bench.analysis.links.table import LinkTable, Reading
from allreduce_bench.analysis.links.verdict import LinkStandard, LinkVerdict
from allreduce_bench.measure.links.fabric_survey import FabricSurvey
from allreduce_bench.results.console import fold_hosts


@dataclass
class Matrix:
    """Every pair of one rail, by [source, destination]."""

    names: list
    gb_s: np.ndarray
    latency_us: np.ndarray

    def table(self, **known):
        ends = np.indices(self.gb_s.shape)
        figures = (*ends, self.latency_us, self.gb_s, np.full_like(self.gb_s, np.nan))
        return LinkTable(self.names, **known).with_readings(np.stack(figures, axis=2), False)

    def findings(self, **standard):
        return LinkVerdict([self.table()], LinkStandard(**standard)).findings()


def accusations(findings):
    """The start of each line that fails or is unknown."""
    return [str(one).split(" (")[0] for one in findings if one.status not in ("pass", "warn")]


def named(hosts):
    return fold_hosts(f"h{host}" for host in hosts)


@dataclass
class Fabric:
    """Hosts under leaf switches, eight of which are under each spine. A healthy port gives 50 GB/s.

    Pairs that leave a leaf at the same time share its uplink equally. The arrays have an entry for
    each rail, and then for each host or leaf. A test plants a fault by changing one.
    """

    hosts: int
    per_leaf: int
    rails: int = 8
    oversubscription: float = 1
    noise: float = 0.05
    random: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    def __post_init__(self):
        self.names = [f"h{host}" for host in range(self.hosts)]
        self.leaf = np.arange(self.hosts) // self.per_leaf  # as cabled
        self.leaves = self.leaf.max() + 1
        self.topology = {f"s{n}": self.names_under(n) for n in range(self.leaves)}
        for spine in range(0, self.leaves, 8) if self.leaves > 8 else ():
            self.topology[f"spine{spine // 8}"] = self.names_under(*range(spine, spine + 8))
        self.sending, self.receiving = np.full((2, self.rails, self.hosts), 50.0)
        self.through_leaf, self.through_uplink = np.full((2, self.rails, self.leaves), np.inf)
        self.uplink = np.full((self.rails, self.leaves), 50 * self.per_leaf / self.oversubscription)
        self.loss = np.zeros((self.rails, self.hosts))
        self.slow_pairs = set()

    def names_under(self, *leaves):
        return [self.names[host] for host in np.flatnonzero(np.isin(self.leaf, leaves))]

    def survey(self, is_sampled=None, seed="r1", **standard):
        is_sampled = self.hosts > 32 if is_sampled is None else is_sampled
        tables = [LinkTable(self.names, f"ib{n}", is_sampled, True) for n in range(self.rails)]
        standard = LinkStandard(**{"topology": self.topology} | standard)
        return FabricSurvey(tables, standard, self.measure, lambda line: None, seed)

    def findings(self, **options):
        survey = self.survey(**options)
        return [*survey.verdict().findings(), *survey.load_findings]

    def measure(self, rounds):
        return {rail: self._measure_round(rail, *round_) for rail, round_ in rounds.items()}

    def _measure_round(self, rail, pairs, is_under_load):
        assert max(Counter(host for pair in pairs for host in pair).values(), default=1) == 1
        forward = np.array(pairs, int).reshape(-1, 2)
        directions = [forward] if is_under_load else [forward, forward[:, ::-1]]
        return [reading for ends in directions for reading in self._send(rail, *ends.T)]

    def _send(self, rail, sources, destinations):
        rates = np.minimum(self.sending[rail, sources], self.receiving[rail, destinations])
        is_leaving = self.leaf[sources] != self.leaf[destinations]
        for leaves in (self.leaf[sources], self.leaf[destinations]):
            sharing = np.bincount(leaves[is_leaving], minlength=self.leaves).clip(1)
            limits = np.minimum(self.through_uplink[rail], self.uplink[rail] / sharing)
            rates = np.minimum(rates, np.where(is_leaving, limits[leaves], np.inf))
            rates = np.minimum(rates, self.through_leaf[rail, leaves])
        for a, b in self.slow_pairs:
            rates[(sources == a) & (destinations == b)] /= 2
        latency, rates = self.random.normal(1, self.noise, (2, len(rates))) * [
            [5] * len(rates),
            rates,
        ]
        loss = self.loss[rail, sources] + self.loss[rail, destinations]
        columns = (sources, destinations, latency, rates, loss)
        return list(map(Reading, *(column.tolist() for column in columns)))

    def plant(self, kind):
        """Make something 2 times as slow, and return the line that names it exactly."""
        rail, host = self.random.integers(self.rails), self.random.integers(self.hosts)
        ways = [[self.sending], [self.receiving], [self.sending, self.receiving]]
        if kind in ("port", "host"):
            for rates in ways[self.random.integers(3)]:
                rates[rail if kind == "port" else slice(None), host] /= 2
            return f"SLOW PORT: h{host} ib{rail}" if kind == "port" else f"SLOW NODE: h{host}"
        rails = [rail, slice(None)][self.random.integers(2)]
        (self.through_leaf if kind == "switch" else self.through_uplink)[rails, self.leaf[host]] = (
            25
        )
        return f"s{self.leaf[host]}"

    def names_exactly(self, planted, findings):
        """Whether the findings name what `plant` returned, and drain just a host that it named."""
        faults = [one for one in findings if one.status not in ("pass", "warn")]
        if len(faults) != 1 or any(one.kind == "MISCABLED" for one in findings):
            return False
        if planted.startswith("SLOW"):
            return accusations(faults) == [planted] and faults[0].drains
        sides, _, where = str(faults[0]).partition(" (")
        is_its_hosts = fold_hosts(self.topology[planted]) in sides.split()
        return is_its_hosts and planted in where.replace(",", " ").split() and not faults[0].drains


def simulate(hosts, trials, seed):
    """Return how many healthy fabrics were accused, how many faults were named, and most rounds."""
    random, accused, exact, rounds = np.random.default_rng(seed), 0, 0, 0
    for trial in range(trials):
        count = int(random.integers(*hosts, endpoint=True))
        per_leaf = next(n for n in (32, 16, 8, 4) if count >= 2 * n)
        count -= count % per_leaf == 1  # A switch with one host cannot be told from that host.
        shape = {"oversubscription": random.choice([1, min(4, per_leaf // 2)]), "random": random}
        healthy, faulty = (Fabric(count, per_leaf, **shape) for _ in range(2))
        planted = faulty.plant(("port", "host", "uplink", "switch")[trial % 4])
        surveys = [fabric.survey(seed=f"r{trial}") for fabric in (healthy, faulty)]
        clean, found = ([*one.verdict().findings(), *one.load_findings] for one in surveys)
        accused += bool(accusations(clean)) or any(one.kind == "MISCABLED" for one in clean)
        exact += faulty.names_exactly(planted, found)
        rounds = max(rounds, *(one.rounds for one in surveys))
    return accused, exact, rounds
