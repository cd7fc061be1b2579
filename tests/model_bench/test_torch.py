"""Training with PyTorch, in an environment that has neither MPI nor TensorFlow."""

import json
import re

import numpy as np
import pytest

from tests.support.running import (
    STAND_IN_GPU,
    WITHOUT_MPI,
    bench,
    hiding,
    mpirun,
    run,
    run_for_rows,
    torchrun,
    train,
    train_together,
)

pytestmark = pytest.mark.slow

QUICK = "--batch-size 4 --num-warmup-batches 1 --num-batches-per-iter 2 --num-iters 2"
MINE = f"{QUICK} --model tests.support.torch_models"
WAYS = [(how, backend) for how in ("allreduce", "fsdp") for backend in ("torch-gloo", "cpu")]


def equivalence_runs(folder, few_digits):
    tasks = {
        "tokens": f"--model TinyGPT {QUICK} --optimizer momentum --learning-rate 0.1",
        "digits": f"--model SmallCNN --data-dir {few_digits} --num-passes 2 --optimizer adam",
    }

    def runs(way, flags, ranks=3):
        return {
            f"{task} {way}": f"-np {ranks} --framework torch {own} --seed 3 {flags} "
            f"--checkpoint-dir '{folder}/{task} {way}'"
            for task, own in tasks.items()
        }

    found = runs("alone", "--strategy independent --batch-size 12", ranks=1)
    found |= runs(
        "unmoved", "--strategy independent --batch-size 12 --learning-rate 1e-30", ranks=1
    )
    found["first pass"] = runs("resumed", "--batch-size 4 --num-passes 1")["digits resumed"]
    found["digits resumed"] = runs("resumed", "--batch-size 4 --strategy fsdp")["digits resumed"]
    for how, backend in WAYS:
        found |= runs(f"{how} {backend}", f"--strategy {how} --backend {backend} --batch-size 4")
    for name in found:
        (folder / name).mkdir()
    forgetful = f"--framework torch --model SmallCNN --optimizer adam {QUICK}"
    return found | {"no data": f"{forgetful} --checkpoint-dir '{folder}/digits resumed'"}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    return tmp_path_factory.mktemp("checkpoints")


@pytest.fixture(scope="module")
def trained(ends, checkpoints):
    """By task and way, how the run ended and its final state."""

    def outcome(name):
        finished = ends[name].ok()
        with np.load(checkpoints / name / "checkpoint.npz") as saved:
            state = [saved[array].ravel() for array in saved.files if array != "bookmark"]
        return finished, np.concatenate(state)

    return outcome


@pytest.mark.parametrize("task", ["tokens", "digits"])
@pytest.mark.parametrize(("how", "backend"), WAYS)
def test_three_ranks_end_with_the_weights_of_one_process(trained, task, how, backend):
    (finished, state), (alone, wanted) = (
        trained(f"{task} {way}") for way in (f"{how} {backend}", "alone")
    )
    assert np.abs(wanted - trained(f"{task} unmoved")[1]).max() > 5e-3
    np.testing.assert_allclose(state, wanted, rtol=0, atol=5e-5)
    assert {(row["strategy"], row["backend"]) for row in finished.rows} == {(how, backend)}
    assert all(finished.column("loss")) and all(finished.column("accuracy")) == (task == "digits")
    for column in ("loss", "accuracy"):
        found, right = ([float(c or 0) for c in f.column(column)] for f in (finished, alone))
        assert found == pytest.approx(right, rel=1e-4)


def test_fsdp_resumes_from_ddps_checkpoint(trained):
    finished, state = trained("digits resumed")
    assert "at step 4, after pass 1" in finished.out
    np.testing.assert_allclose(state, trained("digits alone")[1], rtol=0, atol=5e-5)


def test_a_forgotten_data_dir_is_refused(ends):
    assert "Add --data-dir" in ends["no data"].error()


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    return tmp_path_factory.mktemp("traces")


@pytest.fixture(scope="module")
def ends(checkpoints, traces, digits, few_digits):
    tiny = f"--model TinyGPT {QUICK}"
    runs = {
        "ddp, no broadcast": (tiny, "no_torch_broadcast"),
        "fsdp, no broadcast": (f"{tiny} --strategy fsdp", "no_torch_broadcast"),
        "ddp, no sum": (f"{tiny} --fp16-allreduce", "ddp_sends_nothing"),
        "fsdp, no sum": (f"{tiny} --strategy fsdp", "fsdp_reduces_to_zeros"),
        "ddp, slow": f"{MINE}:slow_on_rank_1 --explain --num-iters 4",
        "fsdp, slow": f"{MINE}:slow_on_rank_1 --explain --num-iters 4 --strategy fsdp",
        "fsdp": f"{tiny} --strategy fsdp --explain",
        "fsdp in bf16": f"{tiny} --strategy fsdp --explain --precision bf16",
        "buckets": f"{tiny} --fp16-allreduce --fusion-size 200K --profile {traces}",
        "traced on cpu": f"{tiny} --backend cpu --profile {traces}/cpu",
        "all in bf16": f"{MINE}:normalised --precision bf16 --strategy independent,allreduce,fsdp",
        "own": f"{MINE}:with_batch_and_loss --sequence-length 11 --strategy allreduce,fsdp",
        "hooks": f"{MINE}:with_hooks --seed 1",
        "hooks, fast": f"{MINE}:with_hooks --seed 1 --learning-rate 9",
        "user first": f"{MINE}:with_a_user_first",
        "categories": f"{MINE}:with_categories",
        "series": f"{MINE}:with_a_series --sequence-length 9",
        "pixels": f"{MINE}:per_pixel --image-size 16 --learning-rate 1e-30",
        "twice": f"{MINE}:the_same --strategy independent,allreduce",
        "float64": f"{MINE}:in_float64 --precision bf16",
        "DeepMLP": f"--framework torch --model deepmlp {QUICK}",
        "too long": "--model TinyGPT --sequence-length 257",
        "no tokens": "--framework torch --model SmallCNN --sequence-length 8",
        "no images": f"{tiny} --data-dir {digits}",
        "too large": "--model TinyGPT --batch-size 100000000",
        "misspelt": "--framework torch --model TinyGTP",
        **{name: f"{MINE}:{name}" for name in REFUSED_FUNCTIONS},
    }
    pairs = {name: (run, None) if isinstance(run, str) else run for name, run in runs.items()}
    on_two = {name: (f"-np 2 {line}", patch) for name, (line, patch) in pairs.items()}
    on_three = equivalence_runs(checkpoints, few_digits)
    return train_together(torchrun(3), on_three | on_two, WITHOUT_MPI)


REFUSED_FUNCTIONS = {
    "with_uneven_batch": "has tensors of [2, 3] samples",
    "with_wrong_batch": "cannot train: mat1 and mat2 shapes",
    "attention_first": "cannot tell what",
    "scripted": "gives TorchScript",
    "frozen": "has nothing to train",
    "no_model": "gives str, not a torch.nn.Module",
}


@pytest.mark.parametrize("how", ["ddp", "fsdp"])
@pytest.mark.parametrize(
    ("fault", "when"),
    [("no broadcast", "after the broadcast, the weights of rank 1"), ("no sum", "in a known sum")],
)
def test_a_missing_broadcast_and_a_missing_sum_are_caught(ends, how, fault, when):
    finished = ends[f"{how}, {fault}"]
    (row,) = finished.rows
    assert (finished.code, row["status"], row["img_sec"], row["tokens_sec"]) == (1, "wrong", "", "")
    assert f"WRONG: {when}" in finished.out


@pytest.mark.parametrize("how", ["ddp", "fsdp"])
def test_a_slow_rank_is_named_and_the_one_that_waits_for_it_is_not(ends, how):
    finished = ends[f"{how}, slow"].ok()
    assert finished.err.count("SLOW RANK") == finished.err.count("SLOW RANK: 1 on ") == 1
    assert float(finished.rows[0]["img_sec"]) < 4 / 0.05


def test_fsdp_tells_gathering_from_reducing(ends):
    def moved(name):
        finished = ends[name].ok()
        assert float(finished.rows[0]["gather_ms"]) > 0 < float(finished.rows[0]["reduce_ms"])
        found = re.findall(r"(?:the weights|the gradients), (\S+) KiB a step", finished.out)
        return list(map(float, found))

    # Two blocks of 49,984 weights are gathered for each pass, and the other 49,280 only once.
    gathered, reduced = (4 * (blocks * 49_984 + 49_280) / 1024 for blocks in (4, 2))
    assert moved("fsdp") == pytest.approx([gathered, reduced], rel=0.01)
    assert moved("fsdp in bf16") == pytest.approx([gathered / 2, reduced], rel=0.01)


def test_the_bucket_size_and_the_hook_reach_ddp_and_show_in_its_trace(ends, traces):
    (row,) = ends["buckets"].ok().rows
    assert (row["fusion"], row["compression"]) == (f"buckets:{200 << 10}", "fp16")
    trace = json.loads((traces / "allreduce-rank1" / "steps.pt.trace.json").read_text())
    sent = [event["args"] for event in trace["traceEvents"] if event["name"] == "gloo:all_reduce"]
    assert {call["Input type"][0] for call in sent} == {"c10::Half"}
    # A bucket closes with the tensor that fills it, so 583 KiB make two. The default makes one.
    assert len(sent) == 3 * 2
    assert 2 * sum(call["Input Dims"][0][0] for call in sent) == 3 * int(row["gradient_bytes"])


@pytest.mark.parametrize(("name", "folder"), [("buckets", ""), ("traced on cpu", "cpu")])
def test_its_trace_replays_with_the_bytes_that_it_sent(ends, traces, name, folder):
    (row,) = ends[name].ok().rows
    trace = traces / folder / "allreduce-rank0" / "steps.pt.trace.json"
    *kinds, total = bench(f"replay {trace} -np 2 --backend cpu").ok().rows
    # The barrier is the one that the steps start from.
    assert [kind["collective"] for kind in kinds] == ["allreduce", "barrier"]
    assert (total["status"], int(total["size_bytes"])) == ("ok", 3 * int(row["gradient_bytes"]))


def test_every_strategy_in_bf16_with_batch_normalization(ends):
    finished = ends["all in bf16"].ok()
    assert finished.column("precision") == ["bf16"] * 3
    assert finished.column("strategy") == ["independent", "allreduce", "fsdp"]
    assert all(0.3 < float(loss) < 3 for loss in finished.column("loss"))


def test_a_functions_own_batch_and_loss(ends):
    finished = ends["own"].ok()
    assert finished.column("strategy") == ["allreduce", "fsdp"]
    for row in finished.rows:
        assert (row["sequence_length"], row["loss"]) == ("11", "7")
        assert "no gradient for 2 tensors" in row["note"]


def test_a_models_hooks_act_in_training_but_do_not_spoil_the_known_sum(ends):
    (slow,), (fast,) = (ends[name].ok().column("loss") for name in ("hooks", "hooks, fast"))
    assert float(slow) == float(fast)


@pytest.mark.parametrize(
    ("name", "length"), [("user first", "7"), ("categories", ""), ("series", "9")]
)
def test_tokens_are_counted_only_where_there_is_a_sequence(ends, name, length):
    assert ends[name].ok().column("sequence_length") == [length]


def test_scores_for_each_pixel_have_their_classes_first(ends):
    assert float(ends["pixels"].ok().rows[0]["loss"]) == pytest.approx(np.log(2), rel=1e-4)


def test_an_image_model_has_no_tokens(ends):
    (row,) = ends["DeepMLP"].ok().rows
    assert (row["image_size"], row["sequence_length"], row["tokens_sec"]) == ("32", "", "")
    assert "Tokens" not in ends["DeepMLP"].out


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("too long", "at most 256 tokens, not 257"),
        ("no tokens", "Drop --sequence-length"),
        ("no images", "--data-dir is for a classifier"),
        ("twice", "Build a new one in each call"),
        ("float64", "needs float32 weights"),
        ("too large", "Lower --batch-size"),
        ("misspelt", "Did you mean TinyGPT"),
        *REFUSED_FUNCTIONS.items(),
    ],
)
def test_refusals(ends, name, message):
    assert message in ends[name].error()


@pytest.mark.parametrize(
    ("launcher", "env"),
    [
        (torchrun(2), WITHOUT_MPI),
        (mpirun(2), hiding("tensorflow")),
        ("horovodrun -np 2", None),
        ("horovodrun --gloo -np 2", None),
    ],
)
def test_under_each_launcher(launcher, env):
    finished = train(f"--model TinyGPT --explain {QUICK}", launcher, env).ok()
    (row,) = finished.rows
    used = [row[name] for name in ("framework", "backend", "np", "sequence_length", "precision")]
    assert used == ["torch", "torch-gloo", "2", "32", "fp32"]
    tokens, spread = float(row["tokens_sec"]), float(row["tokens_sec_1p96sd"])
    assert tokens == pytest.approx(32 * float(row["img_sec"]), rel=1e-4)
    assert spread == pytest.approx(32 * float(row["img_sec_1p96sd"]), rel=1e-4)
    shown = re.search(r"Total tokens/sec on 2 CPU\(s\): (\S+) \+-(\S+)", finished.out).groups()
    assert [*map(float, shown)] == pytest.approx([2 * tokens, 2 * spread], rel=1e-4, abs=0.1)
    assert re.search(r"alone takes .* with --fp16-allreduce, or .* --backend cpu", finished.out)


def test_scaling_from_one_rank():
    finished = train(f"-np 1,2 --model TinyGPT {QUICK} --backend cpu", env=WITHOUT_MPI).ok()
    one, two = map(float, finished.column("img_sec"))
    assert re.search(rf"^cpu allreduce +2 .* {two / one:.0%}$", finished.out, re.M), finished


def test_another_jobs_traffic_is_no_reason_for_a_larger_batch(cluster):
    flags = f"--model DeepMLP --framework torch {QUICK} --explain"
    with cluster.other_job("node2", "node6"):
        out = train(flags, cluster.mpirun(1, 1)).ok().out
    # Other tests may keep the cores busy too, which the same line then says first.
    assert re.search(r"^BUSY: node2 \(.*eth0 carries ", out, re.M) and "--batch-size" not in out


def test_across_hosts_the_link_bounds_the_exchange(cluster):
    flags = f"--model DeepMLP --framework torch {QUICK} --backend cpu --explain"
    (row,) = train(flags, cluster.mpirun(1, 1)).ok().rows
    assert row["hosts"] == "2"
    assert float(row["reduce_ms"]) > 0.8e3 * int(row["gradient_bytes"]) / 125e6


def test_the_built_in_models_have_the_weights_of_their_namesakes():
    program = (
        "import torch; from model_bench.catalog import LANGUAGE_MODELS as L;"
        "from model_bench.torch import transformer as t, vision; torch.set_default_device('meta');"
        "made = [vision.resnet50((224, 224, 3), 1000), *map(t.LanguageModel, L.values())];"
        "print(*(sum(map(torch.numel, model.parameters())) for model in made))"
    )
    counts = run(["python", "-c", program], WITHOUT_MPI).ok().out.split()
    assert counts == ["25557032", "149248", "124439808", "109514298"]


def test_without_torch():
    assert "pip install torch" in train("--framework torch", env=hiding("torch")).error()


def test_on_a_stand_in_gpu_it_takes_nccl_and_times_by_events():
    program = "python -m tests.programs.on_stand_in_cuda model_bench"
    flags = f"{MINE}:slow_on_rank_1 --strategy allreduce,fsdp --num-iters 4"
    finished = run_for_rows(f"{torchrun(2)} {program} {flags}", STAND_IN_GPU | WITHOUT_MPI).ok()
    used = [(row["status"], row["device"], row["backend"]) for row in finished.rows]
    assert used == [("ok", "gpu", "torch-nccl")] * 2
    assert finished.err.count("SLOW RANK") == finished.err.count("SLOW RANK: 1 on ") == 1
    assert "slow ranks are not sought" in finished.rows[1]["note"]
