"""What is chosen at the measured sizes, and what follows for the sizes between them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar, cast

T = TypeVar("T")

NO_LIMIT = (1 << 63) - 1


class Candidate(NamedTuple):
    name: str
    values: tuple[object, ...]  # in its library's terms; for a general one, names with values
    # It is wrong for a non-commutative operation, or where ranks pass different datatypes.
    needs_builtin_ops: bool = False
    least_bytes: int = 0  # it changes nothing for smaller messages

    @property
    def variables(self) -> dict[str, str]:
        """Return what a general candidate sets."""
        return dict(cast(Sequence[tuple[str, str]], self.values))


class Span(NamedTuple):
    least: int  # bytes
    most: int
    candidate: Candidate


Range = tuple[int, int]  # the least and most bytes
Choice = Mapping[int, Candidate]  # by measured size; the others keep the present settings
Plan = Mapping[str, Sequence[Span]]  # by collective


def everywhere(candidate: Candidate) -> list[Span]:
    return [Span(0, NO_LIMIT, candidate)]


def without_lone_sizes(choice: Choice, sizes: Sequence[int]) -> Choice:
    """A rule for just the one size that was measured would only flatter the benchmark."""
    return {
        size: choice[size]
        for place, size in enumerate(sizes)
        if size in choice
        and (
            size == sizes[-1] or sum(s in choice for s in sizes[max(0, place - 1) : place + 2]) > 1
        )
    }


def spans_of(choice: Choice, sizes: Sequence[int], ruled: Sequence[Range] = ()) -> list[Span]:
    """The gap between two sizes is changed only if both are.

    The largest goes on upwards, until sizes that are `ruled` already, which it has not beaten.
    """
    spans: list[Span] = []
    ends = (max(least - 1, sizes[-1]) for least, most in ruled if most > sizes[-1])
    end = min(ends, default=NO_LIMIT)
    for size, above in zip(sizes, [*sizes[1:], None], strict=True):
        if size not in choice:
            continue
        most = end if above is None else above - 1 if above in choice else size
        if spans and spans[-1][1:] == (size - 1, choice[size]):
            spans[-1] = spans[-1]._replace(most=most)
        else:
            spans.append(Span(size, most, choice[size]))
    return spans


def overlay(steps: Mapping[int, T], spans: Sequence[tuple[int, int, T]]) -> Iterator[tuple[int, T]]:
    """`steps` has what holds from each size on, starting at 0. The same, with `spans` over it."""
    edges = {*steps, *(edge for least, most, _ in spans for edge in (least, most + 1))}
    last: list[T] = []
    for edge in sorted(edge for edge in edges if edge <= NO_LIMIT):
        below = steps[max(start for start in steps if start <= edge)]
        value = next((value for least, most, value in spans if least <= edge <= most), below)
        if last != [value]:
            yield edge, value
        last = [value]
