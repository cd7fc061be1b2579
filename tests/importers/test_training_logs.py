"""Horovod and KungFu."""

import pytest

from allreduce_bench.analysis.series import training_series
from allreduce_bench.results.reading import read_results
from tests.importers.test_importers import HOROVOD, KUNGFU
from tests.support.logs import facts, launches, log, without

FIGURES = "source backend strategy np model batch_size img_sec total_img_sec"
RESULT = log("kungfu_cpu_and_nccl").splitlines(keepends=True)[0]
STEPS = """\
all reduce 161 tensors of total size: 97.59MiB among 2 peers, using NCCL
warmup step 1, took 0.40s, equivalent data rate: 0.50GiB/s
step 1, took 0.10s, equivalent data rate: 4.00GiB/s
"""


@pytest.mark.parametrize(
    ("name", "second"),
    [
        ("kungfu_cpu_and_nccl", "kungfu nccl allreduce 4 ResNet50 16 80 320"),
        ("kungfu_horovod_result", "horovod horovod allreduce 4 ResNet50 16 70 280"),
    ],
)
def test_each_result_is_of_its_own_tool_and_path(imported, name, second):
    first = "kungfu kungfu allreduce 4 ResNet50 16 50 200"
    assert facts(imported(log(name)).ok(), FIGURES) == [first, second]


@pytest.mark.parametrize(
    "change",
    [
        ("sync-sgd", "sync-sgd-nccl"),
        ("sync-sgd", "sync-sgd-hierarchical-nccl"),
        ('"xla":false', '"xla":true'),
        ('"fuse":false', '"fuse":true'),
        ('"nvlink":"false"', '"nvlink":"true"'),
        ('"bs"', '"data":"disk","bs"'),
        ("BINARY_TREE_STAR", "RING"),
    ],
)
def test_runs_that_differ_are_not_pooled(imported, tmp_path, change):
    imported(RESULT + RESULT.replace(*change)).ok()
    assert len(training_series(read_results([tmp_path / "r.csv"]).rows)) == 2


def test_kungfu_without_its_result(imported):
    finished = imported(log("kungfu_no_result"), "-np", 4).ok()
    assert facts(finished, f"{FIGURES} device") == [
        "kungfu kungfu pair-averaging 4 ResNet50 16 21 84 gpu"
    ]


def test_kungfu_without_its_command(imported):
    finished = imported(without(log("kungfu_no_result"), "Running"), "-np", 4).ok()
    assert facts(finished, "backend strategy") == ["kungfu unknown"]
    assert "strategy is unknown" in finished.err


def test_kungfu_run_echoes_its_command(imported):
    words = "kungfu-run -np 4 python3 bench.py --kf-optimizer=sma"
    echo = "".join(f"[arg] [{n}]={word}\n" for n, word in enumerate(words.split()))
    finished = imported(echo + without(log("kungfu_no_result"), "Running")).ok()
    assert facts(finished, "strategy np") == ["sma 4"]


def test_the_tools_print_the_same_lines(imported):
    tagged = "".join(f"[192.0.2.1.10000::stdout] {line}\n" for line in HOROVOD.splitlines())
    in_kungfus_tree = "$ horovodrun -np 4 python KungFu/benchmark_horovod.py --fp16-allreduce\n"
    finished = imported(tagged + HOROVOD + in_kungfus_tree + HOROVOD).ok()
    assert facts(finished, "source compression") == ["kungfu -", "horovod -", "horovod fp16"]


def test_kungfu_on_cpus_is_known_by_its_warm_up(imported):
    text = without(HOROVOD, "Number", "Total").replace("GPU", "CPU")
    text = text.replace("Iter #0", "Warmup Step #0: 3.0 img/sec per CPU, took 2.667s\nIter #0")
    assert facts(imported(text, "-np", 2).ok(), "source device iters") == ["kungfu cpu 2"]


def test_bytepss_copy_of_the_benchmark(imported):
    finished = imported("$ bpslaunch python3 benchmark_byteps.py\n" + HOROVOD).ok()
    assert facts(finished, "source backend") == ["byteps byteps"]


def test_processes_that_each_trained_alone(imported):
    alone = without(HOROVOD, "Total").replace("GPUs: 4", "GPUs: 1")
    finished = imported("$ mpirun -np 2 python benchmark.py\n" + alone).ok()
    assert (finished.column("np"), "trained alone" in finished.err) == (["1"], True)


@pytest.mark.parametrize("stray", ["Model: 85\nNumber of GPUs: 8\n", "RESULT: 0 errors\n"])
def test_a_job_scripts_own_lines_are_no_failed_run(imported, stray):
    assert imported(stray + log("osu7_int")).ok().err == ""


def test_a_result_is_not_credited_to_the_run_above_it(imported):
    finished = imported(HOROVOD + RESULT).ok()
    assert facts(finished, "source model img_sec") == ["horovod VGG16 100", "kungfu ResNet50 50"]


def test_a_cut_result_loses_only_itself(imported):
    finished = imported(RESULT + RESULT[:60])
    assert (finished.code, finished.column("img_sec")) == (1, ["50"])
    assert "cut short" in finished.err


def test_kungfus_all_reduce_runs_are_kept_apart(imported):
    ring = KUNGFU.replace('"np"', '"strategy":"RING","np"')
    finished = imported(STEPS + KUNGFU + ring).ok()
    assert facts(finished, "backend np equivalent_gib_s parameters") == [
        *("nccl 2 4 -", "cpu 4 2 -"),
        "cpu 4 2 strategy=RING",
    ]
    assert (launches(finished), "cut short" in finished.err) == (3, True)
