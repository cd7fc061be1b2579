"""The lines that NCCL and RCCL print under NCCL_DEBUG_SUBSYS=COLL."""

import re
from collections import Counter

from allreduce_bench.cases.collectives import COLLECTIVES
from allreduce_bench.cases.traces.calls import Call, CallTable, Trace, new_call, our_collective
from allreduce_bench.cases.traces.streaming import TraceFile

_MARK = ": opCount "
_CALL = re.compile(
    r"(?::(\d{1,9}):\d{1,9} \[(\d{1,4})\] )?NCCL INFO (\w{1,30}): opCount \w+ sendbuff \S+ "
    r"recvbuff \S+ (?:acc \S+ )?count (\d{1,16}) datatype (\d{1,2}) op (\d{1,10}) root -?\d+ "
    r"comm \S+ \[nranks=(\d{1,7})\]",
    re.ASCII,
)
_HOST = re.compile(r"[\w.-]*")
_LONGEST_HOST = 255
_DTYPES = (
    *("int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64"),
    *("bfloat16", "f8e4m3", "f8e5m2"),
)
_OPS = {"1": "prod", "2": "max", "3": "min", "4": "avg"}


def read_nccl_log(file: TraceFile) -> Trace:
    trace, table, calls = Trace("NCCL log"), CallTable(), list[Call]()
    by_rank = Counter[str]()
    for line in file.lines():
        if _MARK not in line:
            continue
        matches = list(_CALL.finditer(line))  # ranks that share a stream may share a line
        if broken := line.count(_MARK) - len(matches):
            trace.left_out["its line is cut short or garbled"] += broken
        for match in matches:
            rank = _name_rank(line, match)
            by_rank[rank] += 1
            if rank != next(iter(by_rank)):
                continue
            if call := _call(*match.groups()[2:]):
                if table[call] == len(calls):
                    calls.append(call)
                trace.calls.append(calls[table[call]])
            else:
                trace.left_out[f"we do not know {match[3]} of datatype {match[5]}"] += 1
    trace.ranks = max((call.kind.group_size or 1 for call in calls), default=None)
    if calls:
        trace.notes.append("the log does not say the job's ranks, so its largest group's are taken")
    if len(by_rank) > 1:
        trace.notes.append(
            f"of the log's {len(by_rank)} ranks, which made {min(by_rank.values())} to "
            f"{max(by_rank.values())} calls, only the first is read: {next(iter(by_rank))}"
        )
    return trace


def _name_rank(line: str, match: re.Match[str]) -> str:
    backwards = _HOST.match(line[max(0, match.start() - _LONGEST_HOST) : match.start()][::-1])
    return f"{backwards[0][::-1]}:{match[1]} [{match[2]}]" if backwards and match[1] else "unnamed"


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
