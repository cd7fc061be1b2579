"""Which parameter server holds what."""

from hypothesis import given
from hypothesis import strategies as st

from model_bench.keras.strategies.sharding import shard_variables


@given(st.lists(st.integers(1, 100_000), min_size=1), st.integers(1, 5), st.booleans())
def test_every_element_has_exactly_one_server(counts, servers, split):
    pieces = sorted(piece for shard in shard_variables(counts, servers, split) for piece in shard)
    for variable, count in enumerate(counts):
        edges = [edge for piece in pieces if piece.variable == variable for edge in piece[1:]]
        assert (edges[0], edges[-1], edges[1:-1:2]) == (0, count, edges[2::2])
        assert split or len(edges) == 2


def test_a_large_variable_is_sliced_evenly():
    assert shard_variables([90_000], 3, split=True) == [
        [(0, n, n + 30_000)] for n in (0, 30_000, 60_000)
    ]
