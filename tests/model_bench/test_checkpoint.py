"""Which runs may replace a checkpoint."""

import json
import shutil

import numpy as np
import pytest

from tests.support.softmax import Softmax, train_softmax


@pytest.fixture
def saved(tmp_path, few_digits):
    """A checkpoint of one pass over real data."""
    train_softmax(f"--checkpoint-dir {tmp_path} --data-dir {few_digits} --num-passes 1").ok()
    return tmp_path / "checkpoint.npz"


@pytest.fixture
def other_digits(tmp_path_factory, few_digits):
    """Other images of the same shape, in a file of the same name."""
    path, arrays = tmp_path_factory.mktemp("other") / few_digits.name, dict(np.load(few_digits))
    np.savez(path, **arrays | {"x_train": arrays["x_train"][:, ::-1]})
    return path


class OfDigits(Softmax):
    """As a real model does, it has the same variables on random data as on real data."""

    def __init__(self, strategy, settings, world, data):
        super().__init__(strategy, settings, world, data)
        self._weights = np.zeros((64, 10))

    def synthetic_steps(self):
        for step in super().synthetic_steps():
            inputs, labels, weights = step.batches[0]
            yield step._replace(batches=[(np.resize(inputs, (len(inputs), 64)), labels, weights)])


def go_on(checkpoint, flags="", trainer=OfDigits):
    return train_softmax(f"--checkpoint-dir {checkpoint.parent} {flags}", trainer=trainer)


def refusal(checkpoint, flags=""):
    before = checkpoint.read_bytes()
    finished = go_on(checkpoint, flags)
    assert checkpoint.read_bytes() == before and finished.rows == []
    return finished.error()


def as_the_first_release_wrote_it(checkpoint):
    arrays = dict(np.load(checkpoint))
    bookmark = json.loads(str(arrays["bookmark"]))
    kept = {name: bookmark[name] for name in ("model", "optimizer", "seed", "passes", "format")}
    np.savez(checkpoint, **arrays | {"bookmark": json.dumps(kept)})


def test_a_run_that_does_not_continue_the_training_is_refused(saved, few_digits, other_digits):
    assert "this run has random data, so it was left as it is. Add --data-dir" in refusal(saved)
    assert "with other contents than this run's" in refusal(saved, f"--data-dir {other_digits}")
    assert "Add --num-passes" in refusal(saved, f"--data-dir {few_digits}")


def test_real_data_does_not_resume_from_random_data(tmp_path, few_digits):
    checkpoint = tmp_path / "checkpoint.npz"
    assert go_on(checkpoint).ok().err == go_on(checkpoint).ok().err == ""
    assert "was trained on random data" in refusal(checkpoint, f"--data-dir {few_digits}")


def test_the_same_data_may_move_and_the_strategy_may_change(saved, few_digits):
    moved = shutil.copy(few_digits, saved.with_name("moved.npz"))
    assert go_on(saved, f"--data-dir {moved} --num-passes 2").ok().err == ""
    finished = go_on(saved, f"--data-dir {moved} --num-passes 3 --strategy independent").ok()
    assert "with allreduce, not independent" in finished.err and finished.column("pass") == ["3"]


def test_start_from_only_reads_and_then_the_run_resumes_from_its_own(saved, other_digits):
    before, tuned = saved.read_bytes(), saved.parent / "tuned" / saved.name
    tuned.parent.mkdir()
    flags = f"--start-from {saved.parent} --data-dir {other_digits} --learning-rate 1e-30"
    assert go_on(tuned, f"{flags} --num-passes 1").ok().column("pass") == ["1"]
    assert go_on(tuned, f"{flags} --num-passes 2").ok().column("pass") == ["2"]
    assert saved.read_bytes() == before
    np.testing.assert_allclose(np.load(tuned)["arr_0"], np.load(saved)["arr_0"])
    assert "random data" in refusal(saved, f"--start-from {saved.parent}")


def test_start_from_needs_a_checkpoint_of_the_model(saved):
    assert "there is no" in train_softmax(f"--start-from {saved.parent}/typo").error()
    assert "Use another --start-from" in train_softmax(f"--start-from {saved.parent}").error()


def test_passes_show_that_the_first_release_had_real_data(saved):
    as_the_first_release_wrote_it(saved)
    assert "was trained on real data" in refusal(saved)


@pytest.mark.parametrize("passes", [False, True])
def test_a_checkpoint_of_unknown_data_is_kept(tmp_path, few_digits, other_digits, passes):
    checkpoint = tmp_path / "checkpoint.npz"
    go_on(checkpoint, f"--data-dir {few_digits} {'--num-passes 1' * passes}").ok()
    as_the_first_release_wrote_it(checkpoint)
    before = checkpoint.read_bytes()
    finished = go_on(checkpoint, f"--data-dir {other_digits} --num-passes 3" * passes).ok()
    (copy,) = tmp_path.glob("original-*/checkpoint.npz")
    assert copy.read_bytes() == before != checkpoint.read_bytes()
    assert f"is kept as {copy}" in finished.out


@pytest.mark.parametrize("loss", [1e20, float("nan")])
def test_a_diverged_model_replaces_no_checkpoint(saved, few_digits, loss):
    class BlowsUp(Softmax):
        def step(self, step):
            return super().step(step)._replace(loss=loss)

    before = saved.read_bytes()
    finished = go_on(saved, f"--data-dir {few_digits} --num-passes 2", BlowsUp)
    assert saved.read_bytes() == before
    assert finished.code == 1 and "has diverged, so it is not saved" in finished.err


def test_what_another_run_saved_meanwhile_is_not_replaced(saved):
    contested = saved.parent / "contested" / saved.name
    contested.parent.mkdir()

    class Overtaken(Softmax):
        def step(self, step):
            shutil.copy(saved, contested)
            return super().step(step)

    with pytest.raises(ValueError, match="was written by another run while this one trained"):
        train_softmax(f"--checkpoint-dir {contested.parent}", ranks=1, trainer=Overtaken)
    assert contested.read_bytes() == saved.read_bytes()
