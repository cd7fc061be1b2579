"""Short names for cases, which say how each differs from the others."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from allreduce_bench.results.parameters import parse_parameters
from allreduce_bench.results.rows import THIS_TOOL
from allreduce_bench.text import one_line

Settings = Mapping[str, Any]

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
    "compression": "compression",
    "phase": "phase",
    "pass_": "pass",
    "size_bytes": "bytes",
}


def distinct_names(cases: Sequence[Settings]) -> list[str]:
    """For each case its backend, and whichever settings tell it from the others."""
    always = {"backend", "buffers", "strategy", "label", "source", "group"}
    shown = _varying(cases) | always
    names = [describe(case, shown) for case in cases]
    namesakes: dict[str, list[int]] = {}
    for index, name in enumerate(names):
        namesakes.setdefault(name, []).append(index)
    for indices in namesakes.values():
        parameters = [parse_parameters(cases[index].get("parameters")) for index in indices]
        for index, words in zip(indices, telling_apart(parameters), strict=True):
            names[index] = f"{names[index]} {words}".rstrip()
    return names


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
