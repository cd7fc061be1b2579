"""N workers at batch B must end where one process at batch N*B does."""

import numpy as np
import pytest

from tests.support.running import STAND_IN_GPU, mpirun, run, train_together

pytestmark = pytest.mark.slow

COMMON = (
    "--model SmallCNN --optimizer momentum --learning-rate 0.05 --seed 3 --num-warmup-batches 1"
)
# By the ranks of the launch that they share, in the order they run.
RUNS = {
    1: {
        "towers": "--strategy towers --num-towers 3 --batch-size 4",
        "towers-ps": "--strategy towers-ps --num-towers 3 --batch-size 4",
        "alone": "--strategy independent --batch-size 12",
    },
    2: {
        "multi-worker": "--strategy multi-worker --batch-size 6",
        "overlapped": "--backend cpu --overlap on --fusion-size 4K --xla --batch-size 6",
        "mpi": "--backend mpi --eager --batch-size 6",
        "nccl": "--kf-optimizer sync-sgd-nccl --overlap on --batch-size 6",
        "hierarchical": "--kf-optimizer sync-sgd-hierarchical-nccl --fuse --batch-size 6",
        "gloo": "--backend torch-gloo --batch-size 6",
        "horovod": "--backend horovod --batch-size 6",
        "fused-horovod": "--backend horovod --fuse --batch-size 6",
    },
    4: {"servers": "--strategy ps-sync --batch-size 6 --num-ps 2 --num-passes 1"},
    3: {
        "cpu": "--backend cpu --batch-size 4",
        "servers": "--strategy ps-sync --batch-size 6 --no-split-var",
    },
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory, few_digits):
    """By name, how the run ended and its final state. `servers` resumes from its namesake."""
    folder, ends = tmp_path_factory.mktemp("trained"), {}
    for ranks, runs in RUNS.items():
        commands = {}
        for name, flags in runs.items():
            (folder / name).mkdir(exist_ok=True)
            files = f"--data-dir {few_digits} --checkpoint-dir {folder / name}"
            commands[name] = f"{COMMON} {files} --num-passes 2 {flags}"
        ends |= train_together(mpirun(ranks), commands, STAND_IN_GPU)

    def outcome(name):
        finished = ends[name].ok()
        with np.load(folder / name / "checkpoint.npz") as saved:
            state = [saved[array].ravel() for array in saved.files if array != "bookmark"]
        return finished, np.concatenate(state)

    first, second = map(float, ends["alone"].column("loss"))
    assert second < first - 0.01, "weights that did not move would be equal for nothing"
    return outcome


@pytest.mark.parametrize("name", ["towers", "towers-ps", *RUNS[2], "cpu"])
def test_same_weights_as_one_process(trained, name):
    (finished, state), (alone, wanted_state) = trained(name), trained("alone")
    np.testing.assert_allclose(state, wanted_state, rtol=0, atol=1e-5)
    for column in ("loss", "accuracy"):
        found, wanted = ([float(cell) for cell in f.column(column)] for f in (finished, alone))
        assert found == pytest.approx(wanted, rel=1e-4)


def test_kungfus_names_and_fuse(trained):
    def used(name):
        row = trained(name)[0].rows[0]
        return row["backend"], row["fusion"], row["note"].split(";")[0]

    assert used("nccl") == ("nccl", f"buckets:{4 << 20}", "overlapped")
    assert used("hierarchical")[:2] == ("nccl+cpu", "all")
    assert used("horovod")[1] == f"buckets:{128 << 20}"
    assert used("fused-horovod")[1] == "all"


def test_other_devices_get_each_steps_sums_and_their_own_batches():
    out = run(f"{mpirun(2)} python -m tests.programs.other_devices").ok().out
    assert out.split() == ["3.0", "30.0", "CPU:0", "CPU:1"]


def test_parameter_servers_too_even_across_a_resume(trained):
    finished, state = trained("servers")
    assert "at step 4, after pass 1" in finished.out
    assert (finished.column("pass"), finished.column("workers")) == (["2"], ["2"])
    np.testing.assert_allclose(state, trained("alone")[1], rtol=0, atol=1e-5)


def test_the_exchange_for_gpus_sums_every_bucket():
    command = f"{mpirun(2)} python -m tests.programs.device_exchange"
    assert run(command, STAND_IN_GPU).ok().out == "3 12\n" * 3
