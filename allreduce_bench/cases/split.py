"""Dividing a job's ranks into groups that run at the same time."""

import operator
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from allreduce_bench.errors import BadInput

_BY_PLACE = ("hosts", "rails")
_OPERATORS: dict[str, Callable[[int, int], int]] = {
    "AND": operator.and_,
    "OR": operator.or_,
    "MOD": operator.mod,
    "DIV": operator.floordiv,
}
_SYMBOLS = {"&": "AND", "|": "OR", "%": "MOD", "/": "DIV"}
_RULE = re.compile(r"(AND|OR|MOD|DIV|[&|%/])\s*(0X[\dA-F]{1,16}|0B[01]{1,64}|\d{1,18})", re.ASCII)
_MASK = re.compile(r"(?:0X)?([\dA-F]{1,16})", re.ASCII)
_VARIABLE, _MASK_VARIABLE = "NCCL_TESTS_SPLIT", "NCCL_TESTS_SPLIT_MASK"


@dataclass(frozen=True)
class Split:
    kind: str  # hosts, rails, or an operator that nccl-tests applies to the rank
    operand: int = 0
    variable: str | None = None  # that asked for it, if --split did not

    def __str__(self) -> str:
        return self.kind if self.needs_hosts else f"{self.kind} {self.operand}"

    @property
    def needs_hosts(self) -> bool:
        return self.kind in _BY_PLACE

    def groups(self, hosts: Sequence[str]) -> list[list[int]]:
        """The ranks of each group, given each rank's host."""
        colors = self._colors(hosts)
        members: dict[int, list[int]] = {color: [] for color in sorted(set(colors))}
        for rank, color in enumerate(colors):
            members[color].append(rank)
        groups = list(members.values())
        if self.variable and len(groups) == 1:
            return groups  # job scripts set a mask of 0 for no split at all
        if alone := next((group for group in groups if len(group) == 1), None):
            asked = f"{self.variable}, as {self}," if self.variable else f"--split {self}"
            raise BadInput(
                f"{asked} leaves rank {alone[0]} of {len(hosts)} in a group of one, which "
                f"communicates nothing. {self._remedy}"
            )
        return groups

    @property
    def _remedy(self) -> str:
        if self.kind == "hosts":
            return "Start two ranks or more on each host"
        if self.kind == "rails":
            return "Start the same number of ranks on two hosts or more"
        return "Start more ranks, or make fewer groups"

    def _colors(self, hosts: Sequence[str]) -> list[int]:
        if not self.needs_hosts:
            return [_OPERATORS[self.kind](rank, self.operand) for rank in range(len(hosts))]
        first_ranks: dict[str, int] = {}
        seen: Counter[str] = Counter()
        colors = []
        for rank, host in enumerate(hosts):
            colors.append(
                seen[host] if self.kind == "rails" else first_ranks.setdefault(host, rank)
            )
            seen[host] += 1
        return colors


def asked_split(flag: str | None, environment: Mapping[str, str]) -> Split | None:
    """By the flag, or else as nccl-tests reads its variables."""
    if flag is not None:
        return _parse(flag, None)
    if mask := environment.get(_MASK_VARIABLE, "").strip():
        if not (digits := _MASK.fullmatch(mask.upper())):
            raise BadInput(f"bad {_MASK_VARIABLE} {mask!r}. Give a hexadecimal mask, such as 0x7")
        return Split("AND", int(digits[1], 16), _MASK_VARIABLE)
    rule = environment.get(_VARIABLE, "").strip()
    return _parse(rule, _VARIABLE) if rule else None


def _parse(text: str, variable: str | None) -> Split:
    if text.strip().lower() in _BY_PLACE:
        return Split(text.strip().lower(), variable=variable)
    if rule := _RULE.fullmatch(text.strip().upper()):
        kind = _SYMBOLS.get(rule[1], rule[1])
        operand = int(rule[2]) if rule[2].isdecimal() else int(rule[2], 0)
        if operand or kind in ("AND", "OR"):
            return Split(kind, operand, variable)
    raise BadInput(
        f"bad {variable or '--split'} {text!r}. Give hosts, rails, or one of AND, OR, MOD and DIV "
        'with a number, above 0 for the last two: "MOD 8", "AND 0x7"'
    )
