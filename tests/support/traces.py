"""Traces in each tool's format, made up."""

import json


def event(name, at=0, duration=1, category="cpu_op", **args):
    return {"ph": "X", "cat": category, "name": name, "ts": at, "dur": duration, "args": args}


def record(name, sent, received=None, dtype="Float", ranks=range(4), at=0, kernel_us=None):
    """An NCCL call as PyTorch shows it: its record, its annotation, and perhaps its kernel."""
    args = {"Collective name": name, "In msg nelems": sent, "Out msg nelems": received or sent}
    args |= {"dtype": dtype, "Group size": len(ranks), "Process Group Ranks": str([*ranks])}
    events = [event("record_param_comms", at, **args), annotation(f"nccl:{name}", [sent], at)]
    if kernel_us:
        events.append(event("ncclDevKernel_Generic", at + 1, kernel_us, "kernel", **args))
    return events


def uneven_record(sent, received, row=1):
    """An all_to_all_single with these splits, which count rows of `row` elements."""
    events = record("all_to_allv", row * sum(sent), row * sum(received), ranks=range(len(sent)))
    events[0]["args"] |= {"In split size": str(sent), "Out split size": str(received)}
    return events


def annotation(name, shape, at=0, duration=1, dtype="float"):
    shapes = {"Input Dims": [shape], "Input type": [dtype]} if shape else {}
    return event(name, at, duration, "user_annotation", **shapes)


def profile(*events, ranks=4):
    flat = [one for item in events for one in (item if isinstance(item, list) else [item])]
    return json.dumps({"distributedInfo": {"world_size": ranks}, "traceEvents": flat}, indent=1)


def nccl_line(name, count, datatype=7, ranks=4, op=0, pid=11):
    return (
        f"wren01:{pid}:{pid} [0] NCCL INFO {name}: opCount 1f sendbuff 0x7f00 recvbuff 0x7f80 "
        f"count {count} datatype {datatype} op {op} root 0 comm 0x55 [nranks={ranks}] stream 0x1\n"
    )


def written(path, text):
    """The path, once it holds `text`."""
    path.write_text(text)
    return path


def by_kind(rows):
    """Calls and bytes by collective, dtype and group size."""
    return {
        (row["collective"], row["dtype"], row["group_size"]): (
            int(row["calls"]),
            int(row["size_bytes"]),
        )
        for row in rows
    }
