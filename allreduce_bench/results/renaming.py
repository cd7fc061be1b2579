"""Giving a host one name across runs, although earlier ones knew it by another."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from allreduce_bench.results.reading import Results
from allreduce_bench.results.rows import CollectiveRow, LinkRow, format_parameters, parse_parameters


def rename_hosts(results: Results, like: Results) -> None:
    """Give each host in `results` the name that it last had in `like`, going by its host name."""
    current: dict[str, str] = {}
    for facts in like.environments.values():
        current |= {hostname: name for name, hostname in _hostnames(facts).items()}
    by_run = {}
    for run_id, facts in results.environments.items():
        names = {old: current.get(hostname, old) for old, hostname in _hostnames(facts).items()}
        is_unambiguous = len(set(names.values())) == len(names)
        if is_unambiguous and any(old != new for old, new in names.items()):
            by_run[run_id] = names
            _rename_in_metadata(facts, names)
    for row in results.rows:
        if not (names := by_run.get(row.run_id, {})):
            continue
        if isinstance(row, LinkRow):
            row.src, row.dst = _renamed(row.src, names), _renamed(row.dst, names)
        elif isinstance(row, CollectiveRow) and "host" in (own := parse_parameters(row.parameters)):
            row.parameters = format_parameters({**own, "host": _renamed(own["host"], names)})


def _hostnames(facts: Mapping[str, Any]) -> dict[str, str]:
    """Map a run's names to host names. Older runs saved only one, which was the host name."""
    hosts = facts.get("hosts")
    records = [one for one in hosts if isinstance(one, dict)] if isinstance(hosts, list) else []
    pairs = [(str(one.get("name")), str(one.get("hostname", one.get("name")))) for one in records]
    uses = Counter(hostname for _, hostname in pairs)
    return {name: hostname for name, hostname in pairs if uses[hostname] == 1}


def _rename_in_metadata(facts: dict[str, Any], names: Mapping[str, str]) -> None:
    for host in facts["hosts"]:
        if isinstance(host, dict) and (old := str(host.get("name"))) in names:
            host.setdefault("hostname", old)
            host["name"] = names[old]
    for key in ("memory_gb_s", "link_speeds_gb_s"):
        if isinstance(by_host := facts.get(key), dict):
            facts[key] = {names.get(host, host): value for host, value in by_host.items()}


def _renamed(member: str, names: Mapping[str, str]) -> str:
    """Rename a host, or one of its ranks, which links on one host write as `host:rank`."""
    host, colon, rank = member.rpartition(":")
    return names.get(member) or (names.get(host, host) + colon + rank)
