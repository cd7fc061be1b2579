"""The timed loop, checks, passes, checkpoints and resizing, on threads and with no framework."""

import sys
import time

import numpy as np
import pytest

from model_bench.settings import Settings
from tests.support.softmax import Softmax, train_softmax


class SlowOnRank1(Softmax):
    def differentiate(self, *batch):
        time.sleep(0.02 * self.world.rank)
        return super().differentiate(*batch)


class NoBroadcast(Softmax):
    def synchronise(self):
        pass


class NoSum(Softmax):
    def sum(self, values):
        return values


def weights_in(folder):
    with np.load(folder / "checkpoint.npz") as saved:
        return saved["arr_0"]


def test_the_lines_and_the_row_need_no_framework():
    finished = train_softmax().ok()
    (row,) = finished.rows
    assert (row["workers"], row["iters"], row["replica_distance"]) == ("2", "3", "0")
    assert f"Total img/sec on 2 CPU(s): {float(row['total_img_sec']):.0f}"[:-2] in finished.out
    assert "tensorflow" not in sys.modules


def test_a_slow_rank_sets_the_rate_and_is_named():
    finished = train_softmax("--explain", trainer=SlowOnRank1).ok()
    assert float(finished.rows[0]["img_sec"]) < 4 / 0.018
    assert finished.err.count("SLOW RANK") == finished.err.count("SLOW RANK: 1 on here") == 1


@pytest.mark.parametrize(
    ("trainer", "when"), [(NoBroadcast, "after the broadcast"), (NoSum, "after training")]
)
def test_weights_that_differ_are_caught_and_not_saved(tmp_path, trainer, when):
    finished = train_softmax(f"--checkpoint-dir {tmp_path}", trainer=trainer)
    assert (finished.code, finished.column("status")) == (1, ["wrong"])
    assert f"WRONG: {when}, the weights of rank 1" in finished.out
    assert list(tmp_path.iterdir()) == []


def test_three_workers_and_a_resume_end_where_one_worker_does(tmp_path, few_digits):
    one, three = tmp_path / "one", tmp_path / "three"
    for folder in (one, three):
        folder.mkdir()
    common = f"--data-dir {few_digits} --learning-rate 0.5 --checkpoint-dir"
    alone = train_softmax(f"{common} {one} --num-passes 2 --batch-size 12", ranks=1).ok()
    train_softmax(f"{common} {three} --num-passes 1", ranks=3).ok()
    resumed = train_softmax(f"{common} {three} --num-passes 2", ranks=3).ok()
    assert resumed.column("pass") == ["2"]
    assert float(resumed.rows[0]["loss"]) == pytest.approx(float(alone.rows[1]["loss"]), rel=1e-4)
    assert float(alone.rows[1]["loss"]) < float(alone.rows[0]["loss"])
    np.testing.assert_allclose(weights_in(three), weights_in(one), atol=1e-6)


def test_resizing_gives_a_row_a_phase():
    finished = train_softmax("--resize-schedule 2:2,1:3,3:1", ranks=3).ok()
    phases = [(row["phase"], row["np"], row["iters"]) for row in finished.rows]
    assert phases == [("1", "2", "2"), ("2", "3", "1"), ("3", "1", "3")]


@pytest.mark.parametrize(
    ("settings", "inside_a_host", "across_hosts"),
    [
        (Settings(), False, True),
        (Settings(xla=True), False, False),
        (Settings(overlap="on"), True, True),
        (Settings(overlap="off"), False, False),
    ],
)
def test_when_a_run_overlaps(settings, inside_a_host, across_hosts):
    assert (settings.overlaps(False), settings.overlaps(True)) == (inside_a_host, across_hosts)
