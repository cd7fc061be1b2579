"""Candidate settings, and the rules by message size that follow from a choice among them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

NO_LIMIT = (1 << 63) - 1


class Candidate(NamedTuple):
    """A setting to try: an algorithm for one collective, or a general setting for them all."""

    name: str
    values: tuple[object, ...]  # in its library's terms; if it is general, (variable, value) pairs
    # It is wrong for a non-commutative operation, or where ranks pass different datatypes.
    needs_builtin_ops: bool = False
    min_bytes: int = 0  # It changes nothing for smaller messages.

    @property
    def variables(self) -> dict[str, str]:
        """The environment variables that a general candidate sets."""
        return dict(cast(Sequence[tuple[str, str]], self.values))


class SizeRule(NamedTuple):
    """The candidate to use for messages in a range of sizes, which includes both ends."""

    min_bytes: int
    max_bytes: int
    candidate: Candidate


Choice = Mapping[int, Candidate]  # by measured size; sizes that it lacks keep the present settings
RulesByCollective = Mapping[str, Sequence[SizeRule]]


def for_all_sizes(candidate: Candidate) -> list[SizeRule]:
    return [SizeRule(0, NO_LIMIT, candidate)]


def drop_isolated_sizes(choice: Choice, sizes: Sequence[int]) -> Choice:
    """Drop each chosen size, except the largest measured, that has no chosen size next to it.

    A rule for exactly one measured size would speed up the benchmark, but hardly any program.
    """

    def has_neighbour(index: int) -> bool:
        return sum(size in choice for size in sizes[max(0, index - 1) : index + 2]) > 1

    kept = (size for index, size in enumerate(sizes) if has_neighbour(index) or size == sizes[-1])
    return {size: choice[size] for size in kept if size in choice}


def rules_for(
    choice: Choice, sizes: Sequence[int], existing: Sequence[tuple[int, int]] = ()
) -> list[SizeRule]:
    """Turn a choice into rules. They cover the gap between two sizes only if both were chosen.

    The largest size's rule extends upwards until it meets the range of an `existing` rule, with
    which it has not been compared.
    """
    rules: list[SizeRule] = []
    ends = (max(low - 1, sizes[-1]) for low, high in existing if high > sizes[-1])
    last_end = min(ends, default=NO_LIMIT)
    for size, above in zip(sizes, [*sizes[1:], None], strict=True):
        if size in choice:
            end = last_end if above is None else above - 1 if above in choice else size
            if rules and (rules[-1].max_bytes, rules[-1].candidate) == (size - 1, choice[size]):
                rules[-1] = rules[-1]._replace(max_bytes=end)
            else:
                rules.append(SizeRule(size, end, choice[size]))
    return rules
