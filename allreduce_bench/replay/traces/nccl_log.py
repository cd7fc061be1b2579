"""Reading the lines that NCCL and RCCL print under NCCL_DEBUG_SUBSYS=COLL.

A line starts with its host's name. If the job printed something with no line break just before,
that text is stuck to the name, as in `0.53wren01` for `wren01`. The names under which one rank
appears are its "aliases".
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from allreduce_bench.cases.collectives import COLLECTIVES
from allreduce_bench.replay.traces.calls import (
    CallTable,
    Trace,
    TracedCall,
    collective_named,
    new_call,
)
from allreduce_bench.replay.traces.streaming import TraceFile
from allreduce_bench.units import counted

_CALL_MARK = ": opCount "
_CALL = re.compile(
    r"(?::(\d{1,9}):\d{1,9} \[(\d{1,4})\] )?NCCL INFO (\w{1,30}): opCount \w+ sendbuff (\S+) "
    r"recvbuff \S+ (?:acc \S+ )?count (\d{1,16}) datatype (\d{1,2}) op (\d{1,10}) root -?\d+ "
    r"comm (\S+) \[nranks=(\d{1,7})\](?: stream (\S+))?",
    re.ASCII,
)
# A call's line that ends before the whole of _CALL_MARK, because the file was cut there.
_TRUNCATED_CALL = re.compile(r"NCCL INFO ?(\w{1,30}(: ?\w{0,7})?)?$")
_GARBLED = "its line is cut short or garbled"
# Ray prints similar lines only once, and adds "[repeated 7x across cluster]".
_RAY_REPEAT_MARK = "x across cluster]"
_HOST = re.compile(r"[\w.-]*")
_MAX_HOST_LENGTH = 255
_CALLS_COMPARED, _COMMUNICATORS_COMPARED = 64, 1024
_DTYPES = (
    *("int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64"),
    *("bfloat16", "f8e4m3", "f8e5m2"),
)
_OPS = {"1": "prod", "2": "max", "3": "min", "4": "avg"}


class _LoggedRank(NamedTuple):
    """One alias of a rank: the host, process id and device with which a line starts."""

    host: str
    process: str

    def __str__(self) -> str:
        return f"{self.host}:{self.process}" if self.process else "unnamed"


_UNNAMED = _LoggedRank("", "")


@dataclass
class _LoggedCommunicator:
    """The start of what one of the wanted rank's communicators did."""

    ranks: int
    first_line: int
    last_line: int = 0
    calls: list[tuple[str, ...]] = field(default_factory=list)
    addresses: set[str] = field(default_factory=set)  # of its buffers and streams

    def is_another_gpu_of(self, other: "_LoggedCommunicator") -> bool:
        """Return whether it made an earlier one's calls in step with it, but on other memory."""
        is_in_step = self.first_line < other.last_line or len(other.calls) == 1
        has_same_calls = all(a == b for a, b in zip(self.calls, other.calls, strict=False))
        is_as_long = len(other.calls) // 2 <= len(self.calls) <= len(other.calls)
        return is_in_step and has_same_calls and is_as_long and not self.addresses & other.addresses


def read_nccl_log(file: TraceFile) -> Trace:
    """Return the first rank's calls. The log is read again whenever a pass mistook that rank."""
    log = _NcclLogReader(file, (), {})
    if (aliases := log.aliases_of_first_rank()) != log.wanted:
        log = _NcclLogReader(file, aliases, {})
    if other_gpus := log.communicators_of_other_gpus():
        log = _NcclLogReader(file, aliases, other_gpus)
    return log.build_trace()


class _NcclLogReader:
    """Reads the calls of the rank that has the `wanted` aliases, or else of the first rank."""

    def __init__(
        self, file: TraceFile, wanted: Collection[_LoggedRank], other_gpus: Mapping[str, int]
    ) -> None:
        self._other_gpus, self._own = other_gpus, dict[str, _LoggedCommunicator]()
        self._trace = Trace("NCCL log", has_ops=True)
        self._table, self._distinct = CallTable(), list[TracedCall]()
        self._calls_by_rank, self.wanted = Counter[_LoggedRank](), set(wanted)
        self._communicators = defaultdict[_LoggedRank, set[str]](set)
        self._folded_lines, self._has_nccl_lines = 0, False
        for line in file.lines():
            if _CALL_MARK in line:
                self._add_line(line)
            elif not self._has_nccl_lines:
                self._has_nccl_lines = "NCCL INFO" in line
        if _TRUNCATED_CALL.search(file.unfinished_line):
            file.read_error = file.read_error or "its last line is unfinished"

    def _add_line(self, line: str) -> None:
        """Count each call in a line for its rank, and add those of the wanted rank to the trace."""
        trace = self._trace
        matches = list(_CALL.finditer(line))  # ranks that share a stream may share a line
        if broken := line.count(_CALL_MARK) - len(matches):
            trace.left_out[_GARBLED] += broken
        self._folded_lines += _RAY_REPEAT_MARK in line
        for match in matches:
            name, buffer, count, datatype, op, communicator, ranks, stream = match.groups()[2:]
            rank = _rank_of(line, match)
            if rank in self.wanted and (gpu := self._other_gpus.get(communicator)):
                rank = rank._replace(process=f"{rank.process} GPU {gpu}")
            self._calls_by_rank[rank] += 1
            self.wanted = self.wanted or {rank}
            self._communicators[rank].add(communicator)
            if rank not in self.wanted:
                continue
            number = self._calls_by_rank[rank]
            if not (own := self._own.get(communicator)):
                own = self._own[communicator] = _LoggedCommunicator(int(ranks), number)
            own.last_line = number
            if len(own.calls) < _CALLS_COMPARED:
                own.calls.append((name, count, datatype, op, ranks))
                own.addresses |= {buffer, stream} - {None, "(nil)", "0", "0x0"}
            if call := _parse_call(name, count, datatype, op, ranks):
                if self._table[call] == len(self._distinct):
                    self._distinct.append(call)
                trace.calls.append(self._distinct[self._table[call]])
            else:
                trace.left_out[f"we cannot replay {name} with datatype {datatype}"] += 1

    def communicators_of_other_gpus(self) -> dict[str, int]:
        """Return the first rank's communicators that are really other ranks', each with a number.

        Where one thread drives several GPUs, its lines all show the same device.
        """
        threads = len(set(self._canonical_ranks().values()))
        groups: list[list[str]] = []  # each has the communicators of one group's ranks
        for address, own in islice(self._own.items(), _COMMUNICATORS_COMPARED):
            with_room = (group for group in groups if (len(group) + 1) * threads <= own.ranks)
            group = next((g for g in with_room if own.is_another_gpu_of(self._own[g[0]])), None)
            if group:
                group.append(address)
            else:
                groups.append([address])
        return {address: gpu for group in groups for gpu, address in enumerate(group) if gpu}

    def _canonical_ranks(self) -> dict[_LoggedRank, _LoggedRank]:
        """Map each alias to the rank's real name, which is its shortest alias.

        Two names are aliases if one host's name ends with the other, and both appear with the same
        process and the same address of a communicator.
        """
        canonical, known = {}, self._communicators
        first_users: dict[tuple[str, str, str], _LoggedRank] = {}  # by host, process, communicator
        for rank, own in known.items():
            endings = (rank._replace(host=rank.host[n:]) for n in range(len(rank.host), 0, -1))
            canonical[rank] = next((end for end in endings if own & known.get(end, set())), rank)
            # Two threads of one rank may have different current devices.
            host, process_id = canonical[rank].host, rank.process.partition(" ")[0]
            for address in sorted(own):
                canonical[rank] = first_users.setdefault(
                    (host, process_id, address), canonical[rank]
                )
        return canonical

    def aliases_of_first_rank(self) -> set[_LoggedRank]:
        """Return every name under which the log's first named rank appears."""
        canonical = self._canonical_ranks()
        first = next((rank for rank in canonical.values() if rank != _UNNAMED), _UNNAMED)
        return {rank for rank in canonical if canonical[rank] == first}

    def build_trace(self) -> Trace:
        """Return the wanted rank's trace, with notes on what was assumed and what is missing."""
        trace, by_rank = self._trace, Counter[_LoggedRank]()
        for rank, canonical in self._canonical_ranks().items():
            by_rank[canonical] += self._calls_by_rank[rank]
        if len(by_rank) > 1 and _UNNAMED in by_rank:
            trace.left_out[_GARBLED] += by_rank.pop(_UNNAMED)
        notes, kinds = trace.notes, {call.kind for call in self._distinct}
        sizes = {kind.group_size or 1 for kind in kinds}
        trace.ranks = max(sizes, default=None)
        if kinds:
            notes.append("the job is assumed to have as many ranks as the log's largest group")
        elif self._has_nccl_lines:
            notes.append("NCCL logged no call")
        else:
            notes.append("it is in no format that we read, or is compressed other than by gzip")
        if len(sizes - {1}) > 1:
            notes.append("the log does not list a group's ranks, so consecutive ones are assumed")
        if any(kind.collective == "send" and (kind.group_size or 1) > 2 for kind in kinds):
            notes.append("NCCL may log an alltoall as a send to every rank, including the sender")
        if len(by_rank) > 1:
            counts = " to ".join(map(str, sorted({min(by_rank.values()), max(by_rank.values())})))
            notes.append(
                f"of the log's {len(by_rank)} ranks, which made {counts} calls each, "
                f"only the first is read: {next(iter(by_rank))}"
            )
        if self._folded_lines:
            trace.gaps.append(
                f"Ray folded other calls into {counted(self._folded_lines, 'line')}, so calls may "
                "be missing. Record with RAY_DEDUP_LOGS=0"
            )
        return trace


def _rank_of(line: str, match: re.Match[str]) -> _LoggedRank:
    """Return the rank that made the matched call. Its host's name ends where the match begins."""
    backwards = _HOST.match(line[max(0, match.start() - _MAX_HOST_LENGTH) : match.start()][::-1])
    if not (backwards and match[1]):
        return _UNNAMED
    return _LoggedRank(backwards[0][::-1], f"{match[1]} [{match[2]}]")


def _parse_call(name: str, count: str, datatype: str, op: str, ranks: str) -> TracedCall | None:
    """Return the call that a line's fields describe, or None if one is unknown or out of range."""
    collective = collective_named(name)
    if not collective or int(datatype) >= len(_DTYPES) or not int(ranks):
        return None
    record = COLLECTIVES.get(collective)
    chunks = int(ranks) if record and record.has_chunks else 1  # NCCL counts one rank's chunk.
    try:
        call = new_call(collective, _DTYPES[int(datatype)], int(count) * chunks, int(ranks))
    except ValueError:
        return None
    return call._replace(op=_OPS.get(op, "sum")) if record and record.reduces else call
