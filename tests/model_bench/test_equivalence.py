"""Keras strategies, in one shared launch. N workers at batch B must end as one does at N*B."""

import numpy as np
import pytest

from tests.support.running import STAND_IN_GPU, mpirun, run, train, train_together

pytestmark = pytest.mark.slow

COMMON = (
    "--model SmallCNN --optimizer momentum --learning-rate 0.05 --seed 3 --num-warmup-batches 1"
)
# In the order they run. The towers and multi-worker must be the first on their ranks.
RUNS = {
    "towers": "-np 1 --strategy towers --num-towers 3 --batch-size 4",
    "towers-ps": "-np 1 --strategy towers-ps --num-towers 3 --batch-size 4",
    "alone": "-np 1 --strategy independent --batch-size 12 --eager",
    "multi-worker": "-np 2 --strategy multi-worker --batch-size 6",
    "overlapped": "-np 2 --backend cpu --overlap on --fusion-size 4K --xla --batch-size 6",
    "mpi": "-np 2 --backend mpi --eager --batch-size 6",
    "nccl": "-np 2 --kf-optimizer sync-sgd-nccl --overlap on --batch-size 6",
    "hierarchical": "-np 2 --kf-optimizer sync-sgd-hierarchical-nccl --fuse --batch-size 6",
    "gloo": "-np 2 --backend torch-gloo --batch-size 6",
    "horovod": "-np 2 --backend horovod --batch-size 6",
    "fused-horovod": "-np 2 --backend horovod --fuse --batch-size 6",
    "cpu": "-np 3 --backend cpu --batch-size 4",
}
# The second resumes from the first.
SERVER_RUNS = {
    "two servers": "-np 4 --strategy ps-sync --batch-size 6 --num-ps 2",
    "servers": "-np 3 --strategy ps-sync --batch-size 6 --no-split-var",
}
# multi-worker and the towers end with the weights of allreduce, so they learn as it does.
LEARNERS = {2: "allreduce,independent,sma,pair-averaging", 3: "ps-sync,ps-async"}
LEARNING = "--model SmallCNN --optimizer adam --learning-rate 0.003 --batch-size 16 --seed 1"
PASSES = 8
RESIZED = "--model tests.support.models:normalised --optimizer adam --resize-schedule 3:2,3:4,3:1"
RESIZED += " --batch-size 4 --num-warmup-batches 1 --num-batches-per-iter 2"


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    return tmp_path_factory.mktemp("checkpoints")


@pytest.fixture(scope="module")
def ends(checkpoints, digits, few_digits):
    runs = {}
    for name, flags in (RUNS | SERVER_RUNS).items():
        folder = checkpoints / name.removeprefix("two ")
        folder.mkdir(exist_ok=True)
        files = f"--data-dir {few_digits} --checkpoint-dir {folder}"
        runs[name] = f"{flags} {COMMON} {files} --num-passes {1 if name == 'two servers' else 2}"
    for ranks, names in LEARNERS.items():
        data = f"--data-dir {digits} --num-passes {PASSES}"
        runs[names] = f"-np {ranks} --strategy {names} {LEARNING} {data}"
    runs |= {f"resized {name}": f"{RESIZED} --backend {name}" for name in ("cpu", "horovod")}
    return train_together(mpirun(4), runs, STAND_IN_GPU)


@pytest.fixture(scope="module")
def trained(ends, checkpoints):
    """By name, how the run ended and its final state."""

    def outcome(name):
        finished = ends[name].ok()
        with np.load(checkpoints / name / "checkpoint.npz") as saved:
            state = [saved[array].ravel() for array in saved.files if array != "bookmark"]
        return finished, np.concatenate(state)

    first, second = map(float, ends["alone"].column("loss"))
    assert second < first - 0.01, "weights that did not move would be equal for nothing"
    return outcome


@pytest.mark.parametrize("name", [name for name in RUNS if name != "alone"])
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


def test_parameter_servers_too_even_across_a_resume(ends, trained):
    assert ends["two servers"].ok().column("num_ps") == ["2"]
    finished, state = trained("servers")
    assert "at step 4, after pass 1" in finished.out
    assert (finished.column("pass"), finished.column("workers")) == (["2"], ["2"])
    np.testing.assert_allclose(state, trained("alone")[1], rtol=0, atol=1e-5)


def test_the_strategies_with_threads_start_and_end_from_the_command_line():
    names = ["ps-sync", "ps-async", "pair-averaging"]
    steps = "--batch-size 4 --num-warmup-batches 1 --num-batches-per-iter 2 --num-iters 2"
    finished = train(f"-np 2 --strategy {','.join(names)} --model SmallCNN --eager {steps}").ok()
    assert (finished.column("strategy"), finished.column("status")) == (names, ["ok"] * 3)


def test_the_exchange_for_gpus_sums_every_bucket():
    command = f"{mpirun(2)} python -m tests.programs.device_exchange"
    assert run(command, STAND_IN_GPU).ok().out == "3 12\n" * 3


@pytest.mark.parametrize(("ranks", "names"), LEARNERS.items())
def test_every_strategy_learns_the_digits_on_two_workers(ends, ranks, names):
    finished = ends[names]
    last = {row["strategy"]: row for row in finished.ok().rows}
    assert list(last) == names.split(",")
    assert "# Strategies" in finished.out
    for name, row in last.items():
        assert (row["workers"], row["pass"], row["status"]) == ("2", str(PASSES), "ok")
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


@pytest.mark.parametrize("backend", ["cpu", "horovod"])
def test_resizing_by_a_schedule(ends, backend):
    finished = ends[f"resized {backend}"].ok()
    assert [(r["phase"], r["np"], r["iters"], r["replica_distance"]) for r in finished.rows] == [
        ("1", "2", "3", "0"),
        ("2", "4", "3", "0"),
        ("3", "1", "3", "0"),
    ]
    assert all(float(cost) > 0 for cost in finished.column("resize_ms"))
    assert "Phase 2: 4 workers, from step 7" in finished.out
