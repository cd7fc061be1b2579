import json
import re
import shutil
import statistics
import sys

import pytest

from allreduce_bench.cases.models import model_tensors
from model_bench.cli import main
from tests.support.running import (
    are_gone,
    finish,
    hiding,
    in_process,
    ranks_of,
    read_rows,
    run,
    started,
    torchrun,
    train,
    wait_until,
)

QUICK = "--batch-size 4 --num-warmup-batches 1 --num-batches-per-iter 2"


@pytest.fixture(scope="module")
def keras_facts(tmp_path_factory):
    path = tmp_path_factory.mktemp("keras") / "mine.keras"
    return path, json.loads(run(f"python -m tests.programs.keras_facts {path}").ok().out)


@pytest.mark.slow
def test_our_tensor_lists_are_those_of_keras(keras_facts):
    assert len(keras_facts[1]) == 5
    for name, counts in keras_facts[1].items():
        assert sorted(model_tensors(name)[1]) == sorted(counts)


@pytest.mark.slow
def test_horovods_lines_and_figures_with_a_slow_rank(tmp_path):
    flags = f"--model tests.support.models:slow_on_rank_1 {QUICK} --num-iters 4 --explain"
    finished = train(f"{flags} --samples {tmp_path}/s.csv").ok()
    (row,) = finished.rows
    lines = [line for line in finished.out.splitlines() if not line.startswith("#")]
    assert lines[1:5] == [
        "Batch size: 4",
        "Number of CPUs: 2",
        "Running warmup...",
        "Running benchmark...",
    ]
    assert all(re.fullmatch(rf"Iter #{n}: \S+ img/sec per CPU", lines[5 + n]) for n in range(4))
    rate, spread = float(row["img_sec"]), float(row["img_sec_1p96sd"])
    assert lines[-3] == f"Img/sec per CPU: {rate:.1f} +-{spread:.1f}"
    assert lines[-2] == f"Total img/sec on 2 CPU(s): {2 * rate:.1f} +-{2 * spread:.1f}"
    assert re.fullmatch(
        r'RESULT: \S+ \+-\S+ {"np":2,"bs":4,"model":".*","strategy":"allreduce"}', lines[-1]
    )
    assert "backend cpu" in finished.out

    seconds = [float(step["time_us"]) / 1e6 for step in read_rows(tmp_path / "s.csv")]
    rates = [8 / (a + b) for a, b in zip(seconds[::2], seconds[1::2], strict=True)]
    assert rate == pytest.approx(statistics.fmean(rates), rel=0.02)
    assert finished.err.count("SLOW RANK") == finished.err.count("SLOW RANK: 1 on ") == 1
    # Alone, rank 0 is many times quicker: the loss is waiting for rank 1, not moving bytes.
    efficiency = float(row["compute_ms"]) / float(row["step_ms"])
    assert float(row["efficiency"]) == pytest.approx(efficiency, rel=1e-4)
    exposed = float(row["step_ms"]) - float(row["compute_ms"])
    assert float(row["exposed_comm_ms"]) == pytest.approx(exposed, abs=0.01)
    assert "waiting for rank 1" in finished.out


@pytest.mark.slow
def test_under_gloo_with_half_precision_and_one_iteration(keras_facts):
    flags = f"--model {keras_facts[0]} {QUICK} --num-iters 1 --fp16-allreduce --optimizer adam"
    finished = train(f"{flags} --fusion-size 4K", "horovodrun --gloo -np 2").ok()
    (row,) = finished.rows
    assert "HOROVOD_FUSION_THRESHOLD=4096" in row["parameters"]  # read as the rank joins
    assert (row["backend"], row["compression"], row["gradient_bytes"]) == ("horovod", "fp16", "126")
    assert row["img_sec_1p96sd"] == row["img_sec_ci95"] == ""
    assert "+-" not in finished.out
    assert finished.err == ""


@pytest.mark.slow
def test_under_torchrun():
    flags = f"--model tests.support.models:normalised {QUICK} --num-iters 1 --overlap on"
    (row,) = train(flags, torchrun(2)).ok().rows
    assert (row["backend"], row["np"], row["status"]) == ("torch-gloo", "2", "ok")


@pytest.mark.slow
def test_scaling_from_one_rank_without_horovod(tmp_path):
    flags = (
        f"-np 1,2 --model deepmlp {QUICK} --num-iters 2 --fp16-allreduce --plot {tmp_path}/p.png"
    )
    finished = train(f"{flags} --learning-rate 1e30 --seed 2", env=hiding("horovod")).ok()
    one, two = map(float, finished.column("img_sec"))
    assert re.search(rf"^cpu allreduce +2 .* {two / one:.0%}$", finished.out, re.M), finished
    assert finished.err.count("the weights are not finite") == 2
    # A ReLU can turn what is not finite into zeros, so the loss may stay a number.
    assert all(("the loss is not finite" in r["note"]) == (not r["loss"]) for r in finished.rows)
    assert "That alone can cut the efficiency" in finished.out
    assert (tmp_path / "p.png").exists()


@pytest.mark.slow
def test_pinning_and_profiles(tmp_path):
    flags = f"--model tests.support.models:normalised {QUICK} --num-iters 1"
    finished = train(f"{flags} --cprofile --profile {tmp_path}", "mpirun -np 1 --bind-to core").ok()
    assert "--bind-to none" in finished.err
    assert "1 thread a rank" in finished.out and "cumulative" in finished.out
    assert list(tmp_path.glob("allreduce-rank0/**/*.xplane.pb"))


@pytest.mark.slow
def test_an_unreadable_image_ends_the_job_with_its_name(tmp_path, dark_and_light):
    shutil.copytree(dark_and_light, tmp_path, dirs_exist_ok=True)
    (tmp_path / "dark" / "3.png").write_text("not an image")
    flags = f"--model SmallCNN --image-size 8 --data-dir {tmp_path} --batch-size 4 --seed 0 --eager"
    assert "dark/3.png" in train(flags).error()


@pytest.mark.slow
@pytest.mark.alone
def test_a_stopped_rank_is_named_in_training_too():
    flags = f"--model SmallCNN {QUICK} --num-iters 1000000 --timeout 2"
    with started(f"python -m model_bench {flags}") as process:
        next(line for line in process.stdout if line.startswith("Iter #3"))
        ranks = ranks_of(process)
        ranks[1].suspend()
        assert re.search("training of SmallCNN .*: rank 1 on ", finish(process).error(3))
        wait_until(lambda: are_gone(ranks.values()), 15)


@pytest.mark.parametrize(
    ("hidden", "flags", "fix"),
    [
        ("tensorflow", "", "pip install tensorflow"),
        ("horovod", "--backend horovod", "install-horovod"),
    ],
)
@pytest.mark.slow
def test_a_missing_package(hidden, flags, fix):
    assert fix in train(flags, env=hiding(hidden)).error()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--num-iters 0", "1 or more"),
        ("--batch-size 0", "1 or more"),
        ("--strategy ps-sync --num-ps 2 -np 2", "leaves no worker"),
        ("--resize-schedule 3:2,3:4 -np 3", "Use -np 4"),
        ("--resize-schedule 3", "ITERATIONS:WORKERS"),
        ("--strategy towers -np 2", "runs in one process"),
        ("--strategy ps-sink", "Did you mean ps-sync"),
        ("--kf-optimizer sgd", "nccl, async-sgd, sma"),
        ("--num-passes 2", "Add --data-dir"),
        ("--data-dir /no/such/folder", "there is no"),
    ],
)
def test_impossible_requests_are_refused_before_tensorflow_loads(flags, message):
    assert message in in_process(*flags.split(), entry=main).error()
    assert "tensorflow" not in sys.modules
