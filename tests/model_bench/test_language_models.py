"""Tokens, several inputs and bfloat16 in Keras."""

import numpy as np
import pytest

from tests.support.running import mpirun, train_together

pytestmark = pytest.mark.slow

QUICK = "--framework keras --batch-size 4 --num-warmup-batches 1 --num-batches-per-iter 2"
QUICK += " --num-iters 2"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("checkpoints")


@pytest.fixture(scope="module")
def ends(folder):
    tiny, mine = f"{QUICK} --model TinyGPT", f"{QUICK} --model tests.support.models"
    learning = f"{tiny} --seed 1 --learning-rate 0.5 --checkpoint-dir {folder}"
    for name in ("one", "two"):
        (folder / name).mkdir()
    runs = {
        "two": f"{learning}/two",
        "bf16": f"{tiny} --precision bf16 --sequence-length 8 --eager",
        "two inputs": f"{mine}:two_inputs --sequence-length 6",
        "two widths": f"{mine}:two_widths",
        "the second width": f"{mine}:two_widths --sequence-length 7",
        "own": f"{mine}:with_batch_and_loss",
        "too long": f"{tiny} --sequence-length 257",
        "another length": f"{mine}:with_batch_and_loss --sequence-length 6",
        "torch's": f"{QUICK} --model tests.support.torch_models:normalised",
    }
    alone = {"one": f"{learning}/one --batch-size 8 --strategy independent"}
    return train_together(mpirun(2), runs) | train_together(mpirun(1), alone)


def test_two_workers_end_with_the_weights_of_one(ends, folder):
    (one,), (two,) = (ends[name].ok().rows for name in ("one", "two"))
    assert float(two["loss"]) == pytest.approx(float(one["loss"]), rel=1e-4)
    assert float(one["loss"]) < np.log(512) - 0.1, "it has learnt nothing"
    saved = [np.load(folder / name / "checkpoint.npz") for name in ("one", "two")]
    for array in set(saved[0].files) - {"bookmark"}:
        np.testing.assert_allclose(*(state[array] for state in saved), rtol=0, atol=1e-4)
    assert two["gradient_bytes"] == str(4 * 149_248)  # as in PyTorch


@pytest.mark.parametrize(
    ("name", "length"),
    [("two", 32), ("bf16", 8), ("two inputs", 6), ("the second width", 7), ("own", 5)],
)
def test_tokens_a_second(ends, name, length):
    (row,) = ends[name].ok().rows
    assert (row["framework"], row["sequence_length"]) == ("keras", str(length))
    assert row["precision"] == ("bf16" if name == "bf16" else "fp32")
    assert float(row["tokens_sec"]) == pytest.approx(length * float(row["img_sec"]), rel=1e-4)


def test_tokens_that_are_in_doubt_are_not_counted(ends):
    assert ends["two widths"].ok().column("tokens_sec") == [""]


def test_a_functions_own_loss(ends):
    assert ends["own"].ok().column("loss") == ["7"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("too long", "at most 256 tokens, not 257"),
        ("another length", "takes 5 tokens. Drop --sequence-length"),
        ("torch's", "Pass --framework torch"),
    ],
)
def test_refusals(ends, name, message):
    assert message in ends[name].error()
