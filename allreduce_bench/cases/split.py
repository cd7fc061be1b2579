"""Dividing a job's ranks into groups that run at the same time."""

import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from allreduce_bench.errors import BadInput

_HOST_BASED_KINDS = ("hosts", "rails")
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
_DEFAULT_REMEDY = "Start more ranks, or make fewer groups"
_REMEDIES = {
    "hosts": "Start two ranks or more on each host",
    "rails": "Start the same number of ranks on two hosts or more",
}


@dataclass(frozen=True)
class Split:
    kind: str  # hosts, rails, or an operator that nccl-tests applies to the rank
    operand: int = 0
    variable: str | None = None  # the environment variable that set it, if --split did not

    def __str__(self) -> str:
        return self.kind if self.needs_hosts else f"{self.kind} {self.operand}"

    @property
    def needs_hosts(self) -> bool:
        return self.kind in _HOST_BASED_KINDS

    def groups(self, hosts: Sequence[str]) -> list[list[int]]:
        """Return the ranks of each group, given each rank's host. Refuse a group of one rank."""
        members: dict[int, list[int]] = {}
        for rank, color in enumerate(self._colors(hosts)):
            members.setdefault(color, []).append(rank)
        groups = [members[color] for color in sorted(members)]
        if self.variable and len(groups) == 1:
            return groups  # job scripts set a mask of 0 for no split at all
        if alone := next((group for group in groups if len(group) == 1), None):
            asked = f"{self.variable}, as {self}," if self.variable else f"--split {self}"
            raise BadInput(
                f"{asked} leaves rank {alone[0]} of {len(hosts)} in a group of one, which "
                f"communicates nothing. {_REMEDIES.get(self.kind, _DEFAULT_REMEDY)}"
            )
        return groups

    def _colors(self, hosts: Sequence[str]) -> list[int]:
        """Return a number for each rank that only its group shares, as for MPI_Comm_split."""
        if not self.needs_hosts:
            return [_OPERATORS[self.kind](rank, self.operand) for rank in range(len(hosts))]
        ranks_on: dict[str, list[int]] = {host: [] for host in hosts}
        colors = []
        for rank, host in enumerate(hosts):
            ranks_on[host].append(rank)
            colors.append(len(ranks_on[host]) if self.kind == "rails" else ranks_on[host][0])
        return colors


def requested_split(flag: str | None, environment: Mapping[str, str]) -> Split | None:
    """Return the split that --split asks for, or else that nccl-tests' variables do."""
    if flag is not None:
        return _parse_split(flag, None)
    if mask := environment.get(_MASK_VARIABLE, "").strip():
        if not (digits := _MASK.fullmatch(mask.upper())):
            raise BadInput(f"bad {_MASK_VARIABLE} {mask!r}. Give a hexadecimal mask, such as 0x7")
        return Split("AND", int(digits[1], 16), _MASK_VARIABLE)
    rule = environment.get(_VARIABLE, "").strip()
    return _parse_split(rule, _VARIABLE) if rule else None


def _parse_split(text: str, variable: str | None) -> Split:
    if text.strip().lower() in _HOST_BASED_KINDS:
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
