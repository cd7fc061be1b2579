"""Keras models, data and faults, in one shared launch."""

import re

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
def ends(folder, dark_and_light):
    tiny, mine = f"{QUICK} --model TinyGPT", f"{QUICK} --model tests.support.models"
    learning = f"{tiny} --seed 1 --learning-rate 0.5 --checkpoint-dir {folder}"
    for name in ("one", "two"):
        (folder / name).mkdir()
    brief = f"{QUICK} --model SmallCNN --num-iters 1"
    images = f"--model SmallCNN --image-size 8 --data-dir {dark_and_light} --batch-size 1 --seed 0"
    images += " --optimizer adam --learning-rate 0.01"
    runs = {
        # The first run sets the threads, and overlapping needs two.
        "gated": (f"{mine}:gated --num-iters 1 --overlap on --fusion-size 16", "noting_sends"),
        "no broadcast": (brief, "no_broadcast"),
        "zeros": (brief, "zeros_for_sums"),
        "zeros in sma": (f"{brief} --strategy sma", "zeros_for_sums"),
        "zeros at a server": (f"{brief} --strategy ps-async", "servers_get_zeros"),
        "explained": f"{brief} --explain --backend horovod",
        "misspelt": "--model ResNet51",
        "too large": "--model SmallCNN --batch-size 100000000",
        "application": f"-np 1 {brief} --model mobilenet --image-size 32 --eager",
        "images": f"{images} --kf-optimizer sma --num-passes 4",
        "one": f"-np 1 {learning}/one --batch-size 8 --strategy independent --eager",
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
    return train_together(mpirun(2), runs)


def test_two_workers_end_with_the_weights_of_one(ends, folder):
    (one,), (two,) = (ends[name].ok().rows for name in ("one", "two"))
    assert float(two["loss"]) == pytest.approx(float(one["loss"]), rel=1e-4)
    assert float(one["loss"]) < np.log(512) - 0.1, "it has learnt nothing"
    saved = [np.load(folder / name / "checkpoint.npz") for name in ("one", "two")]
    assert saved[0].files == saved[1].files and len(saved[0].files) > 20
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
        ("misspelt", "Did you mean ResNet50"),
        ("too large", "Lower --batch-size"),
        ("too long", "at most 256 tokens, not 257"),
        ("another length", "takes 5 tokens. Drop --sequence-length"),
        ("torch's", "Pass --framework torch"),
    ],
)
def test_refusals(ends, name, message):
    assert message in ends[name].error()


def test_a_bucket_is_sent_before_the_backward_pass_ends(ends):
    assert "overlapped" in ends["gated"].ok().out


@pytest.mark.parametrize(
    ("fault", "when"),
    [
        ("no broadcast", "after the broadcast, the weights of rank 1"),
        *((name, "in a known sum, ") for name in ("zeros", "zeros in sma", "zeros at a server")),
    ],
)
def test_a_missing_broadcast_and_an_exchange_of_zeros_are_caught(ends, fault, when):
    finished = ends[fault]
    (row,) = finished.rows
    assert (finished.code, row["status"], row["img_sec"]) == (1, "wrong", "")
    assert f"WRONG: {when}" in finished.out


def test_explain_measures_the_flags_that_it_might_advise(ends):
    pattern = r"alone takes \S+ ms, or \S+ ms with --fp16-allreduce, or \S+ ms with --backend cpu"
    assert re.search(pattern, ends["explained"].ok().out)


def test_a_keras_application(ends):
    finished = ends["application"].ok()
    assert (finished.column("model"), finished.column("image_size")) == (["MobileNet"], ["32"])


def test_a_folder_of_images(ends):
    finished = ends["images"].ok()
    assert (finished.rows[-1]["strategy"], finished.rows[-1]["accuracy"]) == ("sma", "1")
    assert "training samples 18, test samples 2" in finished.out
