"""Short names for cases, which say how each differs from the others."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from allreduce_bench.results.parameters import parse_parameters
from allreduce_bench.results.rows import THIS_TOOL, BenchmarkRow, CollectiveRow, TrainingRow
from allreduce_bench.text import one_line
from allreduce_bench.units import counted, format_bytes

Settings = Mapping[str, Any]

_ALWAYS_NAMED = ("backend", "buffers", "strategy", "label", "source", "group")
_NAMED_WITH_KEY = {
    "np": "np",
    "hosts": "hosts",
    "fusion": "fusion",
    "tensors": "tensors",
    "groups": "groups",
    "group": "group",
    "workers": "workers",
    "num_ps": "servers",
    "batch_size": "batch",
    "image_size": "image",
    "sequence_length": "sequence",
    "compression": "compression",
    "phase": "phase",
    "pass_": "pass",
    "size_bytes": "bytes",
    "calls": "calls",
    "group_size": "group_size",
    "trace_group_size": "traced_group_size",
}


def distinct_names(cases: Sequence[Settings], always: Iterable[str] = _ALWAYS_NAMED) -> list[str]:
    """For each case its backend, and whichever settings tell it from the others."""
    shown = _varying(cases) | set(always)
    names = [describe(case, shown) for case in cases]
    namesakes: dict[str, list[int]] = {}
    for index, name in enumerate(names):
        namesakes.setdefault(name, []).append(index)
    for indices in namesakes.values():
        parameters = [parse_parameters(cases[index].get("parameters")) for index in indices]
        for index, words in zip(indices, telling_apart(parameters), strict=True):
            names[index] = f"{names[index]} {words}".strip()
    return names


def plain_name(row: BenchmarkRow) -> str:
    """What a row is of, in words for a sentence."""
    if isinstance(row, TrainingRow):
        workers = counted(row.workers or row.np, "worker")
        return one_line(f"{row.model} on {workers} over {row.backend}")
    assert isinstance(row, CollectiveRow)
    what = format_bytes(row.size_bytes or 0) if row.workload == "sweep" else row.workload
    ranks = counted(row.np, "rank") + ("" if row.group is None else f" of group {row.group}")
    return one_line(f"{row.collective} of {what} on {ranks} over {row.backend}")


def qualifiers(cases: Sequence[Settings], said: Iterable[str]) -> list[str]:
    """For each, in brackets, what tells it from the others for which the same is `said`."""
    names = tuple(said)
    alike: dict[tuple[object, ...], list[int]] = {}
    for index, case in enumerate(cases):
        alike.setdefault(tuple(map(case.get, names)), []).append(index)
    found = [""] * len(cases)
    for indices in alike.values():
        rest = [{**cases[index], **dict.fromkeys(names)} for index in indices]
        for index, name in zip(indices, distinct_names(rest, ("label", "source")), strict=True):
            found[index] = f" ({name})" if name else ""
    return found


def telling_apart(parameters: Sequence[Mapping[str, str]]) -> list[str]:
    """For each, the few parameters that show how it differs from the others."""
    every = sorted({name for one in parameters for name in one})
    varying = _varying(parameters)
    shown: list[str] = []

    def kinds(names: list[str]) -> int:
        return len({tuple(map(one.get, names)) for one in parameters})

    for name in sorted(every, key=lambda name: name not in varying):
        if name in varying or kinds([*shown, name]) > kinds(shown):
            shown.append(name)
    return [" ".join(f"{name}={one.get(name, 'unset')}" for name in shown) for one in parameters]


def _varying(cases: Sequence[Mapping[str, Any]]) -> set[str]:
    values: dict[str, set[Any]] = {}
    for case in cases:
        for name, value in case.items():
            values.setdefault(name, set()).add(value)
    return {name for name, seen in values.items() if len(seen - {None}) > 1}


def describe(settings: Settings, names: Iterable[str] | None = None) -> str:
    wanted = set(settings if names is None else names) - {"parameters"}
    words = []
    for name, value in settings.items():
        if name not in wanted or value is None or value == THIS_TOOL:
            continue
        if name == "in_place":
            words.append("in-place" if value else "out-of-place")
        elif name in ("source", "label"):
            words.append(f"[{value}]")
        else:
            words.append(
                f"{_NAMED_WITH_KEY[name]}={value}" if name in _NAMED_WITH_KEY else str(value)
            )
    return one_line(" ".join(words))
