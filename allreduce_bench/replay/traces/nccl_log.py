"""The lines that NCCL and RCCL print under NCCL_DEBUG_SUBSYS=COLL."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection
from typing import NamedTuple

from allreduce_bench.cases.collectives import COLLECTIVES
from allreduce_bench.replay.traces.calls import Call, CallTable, Trace, new_call, our_collective
from allreduce_bench.replay.traces.streaming import TraceFile
from allreduce_bench.units import counted

_MARK = ": opCount "
_CALL = re.compile(
    r"(?::(\d{1,9}):\d{1,9} \[(\d{1,4})\] )?NCCL INFO (\w{1,30}): opCount \w+ sendbuff \S+ "
    r"recvbuff \S+ (?:acc \S+ )?count (\d{1,16}) datatype (\d{1,2}) op (\d{1,10}) root -?\d+ "
    r"comm (\S+) \[nranks=(\d{1,7})\]",
    re.ASCII,
)
_CUT_CALL = re.compile(r"NCCL INFO ?(\w{1,30}(: ?\w{0,7})?)?$")
_GARBLED = "its line is cut short or garbled"
_FOLDED = "x across cluster]"  # Ray's "[repeated 7x across cluster]"
_HOST = re.compile(r"[\w.-]*")
_LONGEST_HOST = 255
_DTYPES = (
    *("int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64"),
    *("bfloat16", "f8e4m3", "f8e5m2"),
)
_OPS = {"1": "prod", "2": "max", "3": "min", "4": "avg"}


class _Rank(NamedTuple):
    host: str  # with any word that unended output left before it
    process: str

    def __str__(self) -> str:
        return f"{self.host}:{self.process}" if self.process else "unnamed"


_UNNAMED = _Rank("", "")


def read_nccl_log(file: TraceFile) -> Trace:
    log = _Log(file, ())
    if (spellings := log.spellings_of_first()) != log.wanted:
        log = _Log(file, spellings)
    return log.finish()


class _Log:
    """The calls of the `wanted` ranks, which are all one, or else of the first."""

    def __init__(self, file: TraceFile, wanted: Collection[_Rank]) -> None:
        self._trace = Trace("NCCL log", has_ops=True)
        self._table, self._calls = CallTable(), list[Call]()
        self._by_rank, self.wanted = Counter[_Rank](), set(wanted)
        self._communicators = defaultdict[_Rank, set[str]](set)
        self._folded, self._is_nccls = 0, False
        for line in file.lines():
            if _MARK in line:
                self._take(line)
            elif not self._is_nccls:
                self._is_nccls = "NCCL INFO" in line
        if _CUT_CALL.search(file.unended):
            file.damage = file.damage or "its last line is unfinished"

    def _take(self, line: str) -> None:
        trace = self._trace
        matches = list(_CALL.finditer(line))  # ranks that share a stream may share a line
        if broken := line.count(_MARK) - len(matches):
            trace.left_out[_GARBLED] += broken
        self._folded += _FOLDED in line
        for match in matches:
            name, count, datatype, op, communicator, ranks = match.groups()[2:]
            rank = _rank_of(line, match)
            self._by_rank[rank] += 1
            self.wanted = self.wanted or {rank}
            self._communicators[rank].add(communicator)
            if rank not in self.wanted:
                continue
            if call := _call(name, count, datatype, op, ranks):
                if self._table[call] == len(self._calls):
                    self._calls.append(call)
                trace.calls.append(self._calls[self._table[call]])
            else:
                trace.left_out[f"we do not know {name} of datatype {datatype}"] += 1

    def _true_ranks(self) -> dict[_Rank, _Rank]:
        """`0.53wren01` is `wren01`, if they share a process and a communicator's address."""
        true, known = {}, self._communicators
        for rank, own in known.items():
            endings = (rank._replace(host=rank.host[n:]) for n in range(len(rank.host), 0, -1))
            true[rank] = next((end for end in endings if own & known.get(end, set())), rank)
        return true

    def spellings_of_first(self) -> set[_Rank]:
        true = self._true_ranks()
        first = next((rank for rank in true.values() if rank != _UNNAMED), _UNNAMED)
        return {rank for rank in true if true[rank] == first}

    def finish(self) -> Trace:
        trace, by_rank = self._trace, Counter[_Rank]()
        for rank, true in self._true_ranks().items():
            by_rank[true] += self._by_rank[rank]
        if len(by_rank) > 1 and _UNNAMED in by_rank:
            trace.left_out[_GARBLED] += by_rank.pop(_UNNAMED)
        notes, kinds = trace.notes, {call.kind for call in self._calls}
        sizes = {kind.group_size or 1 for kind in kinds}
        trace.ranks = max(sizes, default=None)
        if kinds:
            notes.append("the log does not say the job's ranks, so its largest group's are taken")
        elif self._is_nccls:
            notes.append("NCCL logged no call")
        else:
            notes.append("it is in no format that we read, or is packed with other than gzip")
        if len(sizes - {1}) > 1:
            notes.append("nor does it say a smaller group's ranks, so neighbours are taken")
        if any(kind.collective == "send" and (kind.group_size or 1) > 2 for kind in kinds):
            notes.append("an alltoall may show as a send to each rank, this one included")
        if len(by_rank) > 1:
            notes.append(
                f"of the log's {len(by_rank)} ranks, which made {min(by_rank.values())} to "
                f"{max(by_rank.values())} calls, only the first is read: {next(iter(by_rank))}"
            )
        if self._folded:
            trace.gaps.append(
                f"Ray folded other calls into {counted(self._folded, 'line')}, so calls may be "
                "missing. Record with RAY_DEDUP_LOGS=0"
            )
        return trace


def _rank_of(line: str, match: re.Match[str]) -> _Rank:
    backwards = _HOST.match(line[max(0, match.start() - _LONGEST_HOST) : match.start()][::-1])
    if not (backwards and match[1]):
        return _UNNAMED
    return _Rank(backwards[0][::-1], f"{match[1]} [{match[2]}]")


def _call(name: str, count: str, datatype: str, op: str, ranks: str) -> Call | None:
    collective = our_collective(name)
    if not collective or int(datatype) >= len(_DTYPES) or not int(ranks):
        return None
    record = COLLECTIVES.get(collective)
    chunks = int(ranks) if record and record.has_chunks else 1  # NCCL counts one rank's
    try:
        call = new_call(collective, _DTYPES[int(datatype)], int(count) * chunks, int(ranks))
    except ValueError:
        return None
    return call._replace(op=_OPS.get(op, "sum")) if record and record.reduces else call
