"""Reading which hosts are under which switch, from Slurm's topology.conf or from Slurm itself."""

import json
import os
import re
import subprocess
import zlib
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

from allreduce_bench.analysis.links.switches import Topology
from allreduce_bench.errors import BadInput
from allreduce_bench.host.variables import TOPOLOGY
from allreduce_bench.job.allocation import slurm_job_id
from allreduce_bench.job.hostfile.entries import check_host_count, expand_ranges, split_list
from allreduce_bench.results.console import fold_hosts, without_domain
from allreduce_bench.text import read_text
from allreduce_bench.units import MIB

_MAX_FILE_BYTES = 4 * MIB
_MAX_NAMES = 1_000_000  # in all of a topology's lists together
_SCONTROL_SECONDS = 10
_SETTING = re.compile(r'\b(\w+)\s*=\s*(?:"([^"]*)"|([^\s=]*)(?=\s|$))\s*')
_FORM = "Write `SwitchName=s1 Nodes=node[1-8]`, or give the output of `scontrol show topology`"


def parse_topology(text: str, source: str) -> Topology:
    """Return all the hosts under each switch. A block of topology/block counts as a switch."""
    nodes: dict[str, list[str]] = {}
    children: dict[str, list[str]] = {}
    total = 0
    for number, settings in _settings_by_line(text, source):
        try:
            if not (name := settings.get("switchname") or settings.get("blockname")):
                if settings.keys() & {"nodes", "switches"}:
                    raise BadInput(f"it has no SwitchName. {_FORM}")
                continue  # such as BlockSizes
            if name in nodes or not settings.keys() & {"nodes", "switches", "blockname"}:
                raise BadInput(f"{name[:80]} is listed twice, or has no Nodes or Switches. {_FORM}")
            nodes[name], children[name] = (_expand(settings.get(k)) for k in ("nodes", "switches"))
            total = _check_total(total + len(nodes[name]) + len(children[name]))
        except BadInput as error:
            raise BadInput(f"{source}, line {number}: {error}") from None
    if unknown := sorted({child for own in children.values() for child in own} - nodes.keys()):
        raise BadInput(f"{source} uses switch {unknown[0]}, but has no line for it. Add one")
    try:
        lowest_first = list(TopologicalSorter(children).static_order())
    except CycleError as error:
        raise BadInput(
            f"in {source}, switch {error.args[1][0]} is below itself. Correct its Switches"
        ) from None
    for name in lowest_first:
        total = _check_total(total + sum(len(nodes[child]) for child in children[name]))
        nodes[name] = list(dict.fromkeys(h for one in (name, *children[name]) for h in nodes[one]))
    return {name: nodes[name] for name in lowest_first}


def _check_total(names: int) -> int:
    if names > _MAX_NAMES:
        raise BadInput(f"the topology has more than {_MAX_NAMES:,} names in all. Check its ranges")
    return names


def _settings_by_line(text: str, source: str) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each line's number and settings, with the keys in lower case as Slurm ignores it."""
    line = ""
    for number, part in enumerate([*text.splitlines(), ""], 1):
        line += part.partition("#")[0].rstrip()
        if line.endswith("\\"):
            line = line[:-1]
            continue
        found = _SETTING.findall(line)
        settings = {key.lower(): quoted or bare for key, quoted, bare in found}
        if _SETTING.sub("", line).strip() or len(settings) < len(found):
            raise BadInput(f"{source}, line {number}: cannot read {line.strip()[:80]!r}. {_FORM}")
        yield number, settings
        line = ""


def _expand(host_list: str | None) -> list[str]:
    names: list[str] = []
    for pattern in split_list(host_list or "") if host_list != "(null)" else ():
        names += expand_ranges(pattern.strip())
        check_host_count(len(names))
    return names


def read_topology(path: Path | None) -> Topology:
    """Return the topology in this file, or with no file that of the Slurm job we are in, if any."""
    if path:
        if topology := parse_topology(read_text(path, _MAX_FILE_BYTES), str(path)):
            return topology
        raise BadInput(f"{path} lists no switch. {_FORM}")
    if slurm_job_id():
        with suppress(OSError, subprocess.SubprocessError, BadInput):
            command = ["scontrol", "show", "topology"]
            shown = subprocess.run(
                command, capture_output=True, text=True, timeout=_SCONTROL_SECONDS
            )
            return parse_topology(shown.stdout, "Slurm's topology")
    return {}


def share_topology(path: Path | None) -> None:
    """Read the topology in the launching process, for ranks that may not see its file."""
    folded = {switch: fold_hosts(hosts) for switch, hosts in read_topology(path).items()}
    os.environ[TOPOLOGY] = b64encode(zlib.compress(json.dumps(folded).encode())).decode()


def topology_of(hosts: Sequence[str], path: Path | None, warn: Callable[[str], None]) -> Topology:
    """Return the part of the topology that has these hosts, under their own names."""
    if packed := os.environ.get(TOPOLOGY):
        folded: dict[str, str] = json.loads(zlib.decompress(b64decode(packed)))
        whole: Topology = {switch: _expand(names) for switch, names in folded.items()}
    else:
        whole = read_topology(path)
    known = {without_domain(host): host for host in hosts}
    known |= {host: host for host in hosts}
    own = {switch: [known[n] for n in names if n in known] for switch, names in whole.items()}
    own = {switch: names for switch, names in own.items() if names}
    if path and not own:
        raise BadInput(
            f"{path} lists none of the hosts, such as {hosts[0]}. Use the same names in both"
        )
    if own and (unlisted := set(hosts).difference(*own.values())):
        warn(f"the topology lacks {fold_hosts(unlisted)}, so no switch is named for them")
    return own
