"""Names for cases. A case's settings are the values of its row's columns, by column name."""

from collections.abc import Iterable, Mapping, Sequence

from allreduce_bench.analysis import group_by
from allreduce_bench.results.rows import (
    THIS_TOOL,
    BenchmarkRow,
    CollectiveRow,
    ReplayRow,
    TrainingRow,
    parse_parameters,
)
from allreduce_bench.text import one_line
from allreduce_bench.units import counted, format_bytes

CaseSettings = Mapping[str, object]

# These columns say how a collective's bytes are spread over the ranks, and what runs beside it.
PATTERN_FIELDS = ("skew", "traffic", "compute")

_ALWAYS_SHOWN = ("backend", "buffers", "strategy", "label", "source", "group")
# The value of one of these means nothing alone, so it is shown as key=value.
_KEYS = {
    **{name: name for name in ("np", "hosts", "fusion", "tensors", "groups", "group", "workers")},
    **{name: name for name in ("compression", "phase", "calls", "group_size", "group_stride")},
    **{name: name for name in PATTERN_FIELDS},
    "num_ps": "servers",
    "batch_size": "batch",
    "image_size": "image",
    "sequence_length": "sequence",
    "pass_": "pass",
    "size_bytes": "bytes",
    "trace_group_size": "traced_group_size",
}


def name_case(row: BenchmarkRow) -> str:
    """Return a short name for a row's case, such as "mpi allreduce 1 KiB float32 np=2"."""
    parts: list[str | None] = []
    if isinstance(row, CollectiveRow):
        size = f"{format_bytes(row.size_bytes)} {row.dtype}" if row.size_bytes else None
        size = size and size + " in place" * bool(row.in_place)
        parts = [row.collective, size, None if row.group is None else f"group {row.group}"]
    elif isinstance(row, TrainingRow):
        parts = [row.model, row.strategy]
    elif isinstance(row, ReplayRow):
        parts = [row.trace, row.layout, row.dimension, row.collective, row.dtype]
    return " ".join(filter(None, [row.backend, *parts, f"np={row.np}"]))


def case_in_words(row: BenchmarkRow) -> str:
    """Describe a collective or training case, as in "allreduce of 1 KiB on 2 ranks over mpi"."""
    if isinstance(row, TrainingRow):
        workers = counted(row.workers or row.np, "worker")
        return one_line(f"{row.model} on {workers} over {row.backend}")
    assert isinstance(row, CollectiveRow)
    what = format_bytes(row.size_bytes or 0) if row.workload == "sweep" else row.workload
    ranks = counted(row.np, "rank") + ("" if row.group is None else f" of group {row.group}")
    return one_line(f"{row.collective} of {what} on {ranks} over {row.backend}")


def format_settings(settings: CaseSettings, names: Iterable[str] | None = None) -> str:
    """Return the settings in `names`, or all of them, on one line. `parameters` is never shown."""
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
            text = f"{value:g}" if isinstance(value, float) else str(value)
            words.append(f"{_KEYS[name]}={text}" if name in _KEYS else text)
    return one_line(" ".join(words))


def distinct_names(
    cases: Sequence[CaseSettings], always_shown: Iterable[str] = _ALWAYS_SHOWN
) -> list[str]:
    """Name each case by the settings, and if need be the parameters, in which the cases differ."""
    shown = _varying_keys(cases) | set(always_shown)
    names = [format_settings(case, shown) for case in cases]
    for indices in group_by(range(len(names)), names.__getitem__).values():
        parameters = [parse_parameters(cases[index].get("parameters")) for index in indices]
        for index, suffix in zip(indices, _distinguishing_parameters(parameters), strict=True):
            names[index] = f"{names[index]} {suffix}".strip()
    return names


def distinguishing_suffixes(cases: Sequence[CaseSettings], stated: Sequence[str]) -> list[str]:
    """Return for each case what, in brackets, sets it apart from those alike in `stated`."""
    suffixes = [""] * len(cases)
    for indices in group_by(range(len(cases)), lambda i: tuple(map(cases[i].get, stated))).values():
        unstated = [{**cases[index], **dict.fromkeys(stated)} for index in indices]
        for index, name in zip(indices, distinct_names(unstated, ("label", "source")), strict=True):
            suffixes[index] = f" ({name})" if name else ""
    return suffixes


def _distinguishing_parameters(parameters: Sequence[Mapping[str, str]]) -> list[str]:
    """Format those of each case's parameters that are needed to tell the cases apart."""

    def count_distinct(names: list[str]) -> int:
        return len({tuple(map(one.get, names)) for one in parameters})

    varying = _varying_keys(parameters)
    shown = sorted(varying)
    for name in sorted({name for one in parameters for name in one} - varying):
        if count_distinct([*shown, name]) > count_distinct(shown):
            shown.append(name)
    return [" ".join(f"{name}={one.get(name, 'unset')}" for name in shown) for one in parameters]


def _varying_keys(cases: Sequence[CaseSettings]) -> set[str]:
    """Return the keys that have several values, not counting None."""
    keys = {key for case in cases for key in case}
    return {key for key in keys if len({case.get(key) for case in cases} - {None}) > 1}
