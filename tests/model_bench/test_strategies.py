import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.image import imsave

from model_bench.keras.strategies.sharding import place
from tests.support.running import train


# multi-worker and the towers end with the weights of allreduce: see test_equivalence.py.
@pytest.mark.parametrize(
    ("ranks", "names"), [(2, "allreduce,independent,sma,pair-averaging"), (3, "ps-sync,ps-async")]
)
@pytest.mark.slow
def test_every_strategy_learns_the_digits_on_two_workers(digits, ranks, names):
    flags = "--model SmallCNN --optimizer adam --learning-rate 0.003 --batch-size 16 --seed 1"
    finished = train(f"-np {ranks} --strategy {names} {flags} --data-dir {digits} --num-passes 8")
    last = {row["strategy"]: row for row in finished.ok().rows}
    assert list(last) == names.split(",")
    assert "# Strategies" in finished.out
    for name, row in last.items():
        assert (row["workers"], row["pass"], row["status"]) == ("2", "8", "ok")
        assert float(row["accuracy"]) >= 0.9, name
        assert float(row["input_wait_ms"]) > 0
        assert bool(row["staleness"]) == (name == "ps-async")
    if ranks == 2:
        apart = {name: float(row["replica_distance"]) for name, row in last.items()}
        assert apart["allreduce"] == 0
        assert 0 < apart["sma"] < apart["independent"] / 2
        assert 0 < apart["pair-averaging"] < apart["independent"]
    if ranks == 3:
        assert float(last["ps-async"]["staleness"]) > 0


@pytest.mark.slow
def test_a_folder_of_images_and_an_unreadable_one(tmp_path):
    for name, level in (("dark", 0.1), ("light", 0.9)):
        (tmp_path / name).mkdir()
        for index in range(10):
            imsave(tmp_path / name / f"{index}.png", np.full((9 + index, 12, 3), level))
    flags = f"--model SmallCNN --image-size 8 --data-dir {tmp_path} --batch-size 4 --seed 0"
    flags += " --optimizer adam --learning-rate 0.01"
    finished = train(f"{flags} --kf-optimizer sma --num-passes 12").ok()
    assert (finished.rows[-1]["strategy"], finished.rows[-1]["accuracy"]) == ("sma", "1")
    assert "training samples 18, test samples 2" in finished.out
    (tmp_path / "dark" / "3.png").write_text("not an image")
    assert "dark/3.png" in train(flags).error()


@given(st.lists(st.integers(1, 100_000), min_size=1), st.integers(1, 5), st.booleans())
def test_every_element_has_exactly_one_server(counts, servers, split):
    pieces = sorted(piece for shard in place(counts, servers, split) for piece in shard)
    for variable, count in enumerate(counts):
        edges = [edge for piece in pieces if piece.variable == variable for edge in piece[1:]]
        assert (edges[0], edges[-1], edges[1:-1:2]) == (0, count, edges[2::2])
        assert split or len(edges) == 2


def test_a_large_variable_is_sliced_evenly():
    assert place([90_000], 3, split=True) == [[(0, n, n + 30_000)] for n in (0, 30_000, 60_000)]
