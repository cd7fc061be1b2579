"""N workers at batch B must end where one process at batch N*B does."""

import numpy as np
import pytest

from tests.support.running import STAND_IN_GPU, mpirun, run, run_for_rows, train

COMMON = (
    "--model SmallCNN --optimizer momentum --learning-rate 0.05 --seed 3 --num-warmup-batches 1"
)


def trained(folder, data, flags, passes=2, launcher=""):
    arguments = f"{COMMON} --data-dir {data} --num-passes {passes} --checkpoint-dir {folder}"
    finished = train(f"{arguments} {flags}", launcher, STAND_IN_GPU).ok()
    with np.load(folder / "checkpoint.npz") as saved:
        state = [saved[name].ravel() for name in saved.files if name != "bookmark"]
    return finished, np.concatenate(state)


@pytest.fixture(scope="module")
def alone(tmp_path_factory, few_digits):
    flags = "-np 1 --strategy independent --batch-size 12"
    finished, state = trained(tmp_path_factory.mktemp("alone"), few_digits, flags)
    first, second = map(float, finished.column("loss"))
    assert second < first - 0.01, "weights that did not move would be equal for nothing"
    return finished, state


@pytest.mark.parametrize(
    ("flags", "launcher"),
    [
        ("--backend cpu -np 3 --batch-size 4", ""),
        ("--backend cpu --overlap on --fusion-size 4K --xla --batch-size 6", ""),
        ("--backend mpi --eager --batch-size 6", mpirun(2)),
        ("--backend horovod --batch-size 6", mpirun(2)),
        ("--backend nccl --batch-size 6", ""),
        ("--strategy multi-worker --batch-size 6", ""),
        ("--strategy towers --num-towers 3 --batch-size 4", ""),
        ("--strategy towers-ps --batch-size 6", ""),
    ],
)
def test_same_weights_as_one_process(alone, tmp_path, few_digits, flags, launcher):
    finished, state = trained(tmp_path, few_digits, flags, launcher=launcher)
    np.testing.assert_allclose(state, alone[1], rtol=0, atol=1e-5)
    for column in ("loss", "accuracy"):
        found, wanted = ([float(cell) for cell in f.column(column)] for f in (finished, alone[0]))
        assert found == pytest.approx(wanted, rel=1e-4)


def test_parameter_servers_too_even_across_a_resume(alone, tmp_path, few_digits):
    flags = "--strategy ps-sync --batch-size 6"
    trained(tmp_path, few_digits, f"{flags} -np 4 --num-ps 2", passes=1)
    finished, state = trained(tmp_path, few_digits, f"{flags} -np 3 --no-split-var")
    assert "at step 4, after pass 1" in finished.out
    assert (finished.column("pass"), finished.column("workers")) == (["2"], ["2"])
    np.testing.assert_allclose(state, alone[1], rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("fault", "when"), [("no-broadcast", "after the broadcast"), ("no-sum", "after training")]
)
def test_weights_that_differ_are_caught(fault, when):
    flags = "--model SmallCNN --num-warmup-batches 1 --num-iters 1 --num-batches-per-iter 1"
    finished = run_for_rows(f"{mpirun(2)} python -m tests.programs.sabotaged {fault} {flags}")
    (row,) = finished.rows
    assert (finished.code, row["status"], row["img_sec"]) == (1, "wrong", "")
    assert f"WRONG: {when}, the weights of rank 1" in finished.out


def test_the_exchange_for_gpus_sums_every_bucket():
    command = f"{mpirun(2)} python -m tests.programs.device_exchange"
    assert run(command, STAND_IN_GPU).ok().out == "3 12\n"
