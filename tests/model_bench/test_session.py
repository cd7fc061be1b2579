"""The timed loop, checks, passes, checkpoints and resizing, on threads and with no framework."""

import re
import sys
import time
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

from allreduce_bench.world import gpus
from model_bench.explain import StepBreakdown, TransferTime, _advice
from model_bench.output import result_lines
from model_bench.settings import Settings
from model_bench.trainer import StandaloneTransfer
from tests.support.results import training_row
from tests.support.softmax import Numpy, Softmax, train_softmax


class SlowOnRank1(Softmax):
    def differentiate(self, *batch):
        time.sleep(0.02 * self.world.rank)
        return super().differentiate(*batch)


class NoBroadcast(Softmax):
    def broadcast_state(self):
        pass


class DriftsApart(Softmax):
    def step(self, step):
        self._weights += self.world.rank
        return super().step(step)


class SumsToZeros(Softmax):
    def sum(self, values):
        return 0 * values


class StaleSums(Softmax):
    def sum(self, values):
        return vars(self).setdefault("first", super().sum(values)).reshape(values.shape)


class Diverges(Softmax):
    """In its last step, so that every loss is still finite."""

    def step(self, step):
        result = super().step(step)
        if self._steps % 8 == 0:
            self._weights[0, 0] = np.inf
        return result


class SlowExchange(Softmax):
    """10 ms of compute, and 20 ms to sum, or `fp16_ms` in half precision."""

    fp16_ms = 25

    def differentiate(self, *batch):
        time.sleep(0.01)
        return super().differentiate(*batch)

    def sum(self, values):
        time.sleep(0.02)
        return super().sum(values)

    def standalone_transfers(self, settings):
        ms = self.fp16_ms if settings.fp16_allreduce else 20
        return nullcontext([StandaloneTransfer("reduce", 8, lambda: time.sleep(ms / 1e3))])


class SlowNetwork(SlowExchange):
    fp16_ms = 10


def weights_in(folder):
    with np.load(folder / "checkpoint.npz") as saved:
        return saved["arr_0"]


def test_the_lines_and_the_row_need_no_framework():
    finished = train_softmax().ok()
    (row,) = finished.rows
    assert (row["workers"], row["iters"], row["replica_distance"]) == ("2", "3", "0")
    assert f"Total img/sec on 2 CPU(s): {float(row['total_img_sec']):.0f}"[:-2] in finished.out
    assert "tensorflow" not in sys.modules


@pytest.mark.parametrize(("rate", "shown"), [(12.34, "12.3 +-2.0"), (0.0412, "0.041 +-2.000")])
def test_a_slow_models_rate_is_not_rounded_away(rate, shown):
    assert next(result_lines(training_row(2, rate), "CPU")) == f"Img/sec per CPU: {shown}"


def test_a_slow_rank_sets_the_rate_and_is_named():
    finished = train_softmax("--explain", trainer=SlowOnRank1).ok()
    assert float(finished.rows[0]["img_sec"]) < 4 / 0.018
    assert finished.err.count("SLOW RANK") == finished.err.count("SLOW RANK: 1 on here") == 1


@pytest.mark.parametrize(
    ("trainer", "when"), [(NoBroadcast, "after the broadcast"), (DriftsApart, "after training")]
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


@pytest.mark.parametrize("trainer", [SumsToZeros, StaleSums])
def test_an_exchange_that_keeps_the_weights_equal_but_sums_wrongly_is_caught(trainer):
    finished = train_softmax(trainer=trainer)
    assert (finished.code, finished.column("status"), finished.column("img_sec")) == (
        1,
        ["wrong"],
        [""],
    )
    assert "WRONG: in a known sum, element 0 of gradient 0 arrives as" in finished.out


def test_weights_that_are_not_finite_are_reported_and_replace_no_checkpoint(tmp_path):
    train_softmax(f"--checkpoint-dir {tmp_path}").ok()
    good = (tmp_path / "checkpoint.npz").read_bytes()
    finished = train_softmax(f"--checkpoint-dir {tmp_path}", trainer=Diverges)
    assert finished.code == 1
    assert "the weights are not finite" in finished.rows[0]["note"]
    assert "so it is not saved" in finished.err and "weights equal" not in finished.out
    assert (tmp_path / "checkpoint.npz").read_bytes() == good


def test_a_pass_that_ends_not_finite_has_no_accuracy_and_fails(few_digits):
    flags = f"--data-dir {few_digits} --num-passes 3 --num-warmup-batches 0"
    finished = train_softmax(flags, trainer=Diverges)
    assert (finished.code, [bool(cell) for cell in finished.column("accuracy")]) == (
        1,
        [True, False],
    )


def test_a_loss_that_has_blown_up_is_a_warning():
    class BlowsUp(Softmax):
        def step(self, step):
            return super().step(step)._replace(loss=1e20)

    assert "the model has diverged" in train_softmax(trainer=BlowsUp).ok().err


def test_a_killed_saves_draft_is_removed(tmp_path):
    (tmp_path / ".checkpoint.npz.4194303").write_text("half")  # no process has this id
    train_softmax(f"--checkpoint-dir {tmp_path}").ok()
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint.npz"]


def test_the_explanations_figures_agree_and_name_the_slow_rank():
    finished = train_softmax("--explain --num-iters 10", trainer=SlowOnRank1).ok()
    pattern = r"takes (\S+) ms, against (\S+) ms .*: (\d+)% efficiency, (\S+) ms exposed"
    step, alone, efficiency, exposed = map(float, re.search(pattern, finished.out).groups())
    assert efficiency == pytest.approx(100 * alone / step, abs=1)
    assert exposed == pytest.approx(step - alone, abs=0.15)
    assert "waiting for rank 1" in finished.out


@pytest.mark.parametrize(
    ("trainer", "ranks", "advice"),
    [
        (
            SlowExchange,
            1,
            "One rank sends nothing, so this says nothing about scaling. Use -np 2 or more.",
        ),
        (SlowExchange, 2, "Most lost time is moving the gradients: try a larger --batch-size."),
        (SlowNetwork, "ab", "--batch-size, or --fp16-allreduce, or a faster network."),
    ],
)
def test_only_what_was_measured_to_help_is_advised(trainer, ranks, advice):
    assert f"{advice}\n" in train_softmax("--explain --num-iters 10", ranks, trainer).ok().out


def test_the_advice_for_fsdp_gives_the_share_of_each_transfer():
    transfers = {"gather": TransferTime(1, 10.0), "reduce": TransferTime(1, 20.0)}
    advice = _advice(training_row(), StepBreakdown(50.0, [20.0, 20.0], 1.0, transfers, {}))
    assert "the weights (33% of the transfers) and moving the gradients (67%)" in advice


def test_workers_that_do_not_wait_also_get_their_rate_by_the_wall_clock():
    finished = train_softmax("--strategy independent", trainer=SlowOnRank1).ok()
    (row,) = finished.rows
    assert float(row["wall_img_sec"]) < 2 * 4 / 0.02 < float(row["total_img_sec"])
    shown = re.search(r"total by the wall clock (\S+) img/sec", finished.out)[1]
    assert float(shown) == pytest.approx(float(row["wall_img_sec"]), abs=0.06)


def test_overlap_and_threads_are_among_the_parameters():
    parameters = train_softmax("--overlap on").ok().rows[0]["parameters"].split(";")
    assert {"overlap=on", "threads=1"} < set(parameters)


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


@pytest.mark.parametrize(("flags", "is_warned"), [("", True), ("--no-cuda", False)])
def test_a_gpu_host_that_trains_on_its_cpu_is_warned_of(monkeypatch, flags, is_warned):
    monkeypatch.setattr(gpus, "has_gpu", lambda: True)
    err = train_softmax(flags).ok().err
    assert ("training runs on the CPU, though there is a GPU on here" in err) == is_warned


@pytest.mark.parametrize(("count", "is_warned"), [(1, True), (2, False)])
def test_ranks_that_share_a_gpu_are_warned_of(monkeypatch, count, is_warned):
    """Each rank sees one GPU, its number 0, as under `srun --gpus-per-task`."""
    monkeypatch.setattr(Numpy, "gpus", 1)
    monkeypatch.setattr(gpus, "count_gpus", lambda: 1)
    monkeypatch.setattr(gpus, "gpu_of_rank", lambda n: SimpleNamespace(uuid=f"GPU-{n % count}"))
    assert ("ranks 0 and 1 share GPU-0" in train_softmax().ok().err) == is_warned


def test_the_loss_is_fetched_only_once_the_devices_are_done():
    class Lazy(Softmax):
        is_busy = False

        def step(self, step):
            self.is_busy, result = True, super().step(step)
            fetch = {"__float__": lambda _: np.nan if self.is_busy else result.loss}
            return result._replace(loss=type("OnDevice", (), fetch)())

        def wait_for_devices(self):
            self.is_busy = False

    (lazy,), (plain,) = (train_softmax(trainer=one).ok().column("loss") for one in (Lazy, Softmax))
    assert float(lazy) == float(plain)
