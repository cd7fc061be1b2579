"""Reading a trace of any format: detecting which it is, and the steps that all formats share."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from allreduce_bench.analysis import group_by
from allreduce_bench.errors import BadInput
from allreduce_bench.replay.traces.calls import CallKind, Trace
from allreduce_bench.replay.traces.groups import StatedGroup, group_for
from allreduce_bench.replay.traces.horovod import read_timeline
from allreduce_bench.replay.traces.nccl_log import read_nccl_log
from allreduce_bench.replay.traces.pytorch import read_profile
from allreduce_bench.replay.traces.streaming import TraceFile
from allreduce_bench.units import counted

_HOW_TO_RECORD = (
    "Give a trace from torch.profiler with record_shapes=True, a log made with NCCL_DEBUG=INFO "
    "NCCL_DEBUG_SUBSYS=COLL, or a timeline from horovodrun --timeline-filename"
)
# A job's log may begin with JSON too.
_PROFILE_KEY = re.compile(r'"(traceEvents|schemaVersion|deviceProperties|distributedInfo)"')


def find_trace(path: Path) -> Path:
    """Return the path, or for a folder of one run's traces that of its first rank."""
    if not path.is_dir():
        return path
    found = sorted(
        file for file in (*path.glob("*.json*"), *path.glob("*/*.json*")) if file.is_file()
    )
    # Ranks, process ids and times are numbers, so names that differ otherwise are other runs.
    runs = group_by(found, lambda file: re.sub(r"\d+", "0", str(file.relative_to(path))))
    if len(runs) == 1:
        return min(found, key=lambda file: [*map(int, re.findall(r"\d+", str(file)))])
    if not runs:
        raise BadInput(f"{path} has no .json file. {_HOW_TO_RECORD}")
    raise BadInput(f"{path} holds several kinds of file. Give one trace, such as {found[0]}")


def read_trace(
    path: Path,
    on_progress: Callable[[float], None] = lambda fraction: None,
    groups: Sequence[StatedGroup] = (),
) -> Trace:
    """Return one rank's calls, or refuse a file that has none. Progress goes from 0 to 1."""
    given, path = path, find_trace(path)
    file = TraceFile(path, on_progress)
    first = next(filter(str.strip, file.text_chunks()), "")
    if not (first or file.read_error):
        raise BadInput(f"{path} has no collective: it is empty. {_HOW_TO_RECORD}")
    start = "".join(first[:1000].split())
    if start.startswith('{"') and _PROFILE_KEY.search(first):
        trace = read_profile(file, groups)
    elif start.startswith("[{") and '"ph":' in start:
        trace = read_timeline(file)
    else:
        trace = read_nccl_log(file)
    if path != given:
        trace.notes.insert(0, f"of the traces in the folder, {path.relative_to(given)} is read")
    _apply_stated_groups(trace, groups)
    dropped = _drop_single_rank_calls(trace)
    trace.notes += dropped
    _pair_sends_and_receives(trace)
    trace.gaps += [
        f"{counted(calls, 'call')} left out: {reason}" for reason, calls in trace.left_out.items()
    ]
    if file.broken_events:
        broken = counted(file.broken_events, "event")
        trace.gaps.append(f"{broken} left out: not valid JSON, so a call may be missing")
    if file.read_error:
        steps = " and the figures per step may be too low" if trace.steps else ""
        cause = f"the file is cut short or damaged ({file.read_error})"
        trace.gaps.insert(0, f"{cause}, so calls may be missing{steps}")
    # A barrier needs no shape, so it is all that is left of a profile that has no shapes.
    if not trace.calls or (trace.left_out and not any(call.kind.dtype for call in trace.calls)):
        if why := "; ".join(trace.gaps or dropped):
            raise BadInput(f"{path} has no collective that can be replayed: {why}")
        why = "".join(f": {note}" for note in trace.notes[-1:])
        raise BadInput(f"{path} has no collective{why}. {_HOW_TO_RECORD}")
    return trace


def _apply_stated_groups(trace: Trace, groups: Sequence[StatedGroup]) -> None:
    """Give the calls of each stated group its stride. Refuse a group that fits no call."""
    stated = {call: group_for(groups, call.kind) for call in set(trace.calls)}
    fitting = {c: group for c, group in stated.items() if group and group.size == c.kind.group_size}
    for group in groups:
        if trace.ranks and trace.ranks % (group.size * group.stride):
            raise BadInput(
                f"--groups {group.text} does not divide the trace's {trace.ranks} ranks. Correct it"
            )
        if group not in fitting.values():
            shown = {str(call.kind.group_size) for call in stated if stated[call] == group}
            cause = f"shows that they ran in groups of {', '.join(sorted(shown))}"
            raise BadInput(
                f"--groups {group.text} fits no call: the trace {cause if shown else 'has none'}. "
                "Leave that entry out"
            )
    new = {call: call._replace(stride=group.stride) for call, group in fitting.items()}
    trace.calls = [new.get(call, call) for call in trace.calls] if new else trace.calls
    trace.in_steps = Counter({new.get(call, call): n for call, n in trace.in_steps.items()})


def _drop_single_rank_calls(trace: Trace) -> list[str]:
    """Drop the calls in groups of one rank, and return a note on them if there were any."""
    dropped = _change_kinds(trace, lambda kind: None if kind.group_size == 1 else kind)
    note = f"{counted(dropped, 'call')} left out, as groups of one rank communicate nothing"
    return [note] if dropped else []


def _pair_sends_and_receives(trace: Trace) -> None:
    """Count each message once, as a `sendrecv`: keep either the sends or the receives."""
    sizes = Counter[str]()
    for call, count in Counter(trace.calls).items():
        sizes[call.kind.collective] += count * call.size_bytes
    if not {"send", "recv"} & set(sizes):
        return
    kept, other = ("recv", "send") if sizes["recv"] > sizes["send"] else ("send", "recv")

    def paired_kind(kind: CallKind) -> CallKind | None:
        if kind.collective == other:
            return None
        return kind._replace(collective="sendrecv") if kind.collective == kept else kind

    dropped = _change_kinds(trace, paired_kind)
    trace.notes.append(
        f"each {kept} counts as a sendrecv, in which every rank sends to the next"
        + (f"; not counted: {counted(dropped, other)}" if dropped else "")
    )


def _change_kinds(trace: Trace, new_kind: Callable[[CallKind], CallKind | None]) -> int:
    """Give each call its new kind, or drop it if that is None. Return how many were dropped."""
    new = {c: c._replace(kind=kind) for c in set(trace.calls) if (kind := new_kind(c.kind))}
    before = len(trace.calls)
    trace.calls = [new[call] for call in trace.calls if call in new]
    trace.in_steps = Counter({new[call]: n for call, n in trace.in_steps.items() if call in new})
    trace.time_us = {kind: us for old, us in trace.time_us.items() if (kind := new_kind(old))}
    # The total included the dropped calls. If it is the kernels' time, it cannot be split.
    if len(trace.calls) < before and all(call.kind in trace.time_us for call in new.values()):
        trace.total_us = sum(trace.time_us.values())
    return before - len(trace.calls)
