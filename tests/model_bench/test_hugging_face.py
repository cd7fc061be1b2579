"""Models that transformers builds from local configs. The Hub is a closed port of our own."""

import json
import socket

import pytest

from allreduce_bench.cases.hugging_face import is_hugging_face, short_name
from allreduce_bench.frameworks.transformers import gradient_tensors
from tests.support.running import bench, hiding, mpirun, train, train_together

QUICK = "--batch-size 2 --num-warmup-batches 1 --num-batches-per-iter 1 --num-iters 2"
SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
SMALL |= {"intermediate_size": 32, "vocab_size": 50, "max_position_embeddings": 24}
EXPERTS = {"num_local_experts": 2, "num_key_value_heads": 2, "output_router_logits": True}
CLASSIFIER = "GPT2ForSequenceClassification"  # which needs a pad token that its config lacks
TRAINED = {
    "llama": {"model_type": "llama", **SMALL, "torch_dtype": "bfloat16"},
    "bert": {"model_type": "bert", **SMALL, "architectures": ["BertForQuestionAnswering"]},
    "roberta": {"model_type": "roberta", **SMALL},
    "t5": {"model_type": "t5", "d_model": 16, "d_ff": 8, "num_layers": 1, "vocab_size": 50},
    "opt": {"model_type": "opt", **SMALL, "word_embed_proj_dim": 16, "layerdrop": 0.5},
    "experts": {"model_type": "mixtral", **SMALL, **EXPERTS},
    "classifier": {"model_type": "gpt2", **SMALL, "architectures": [CLASSIFIER]},
    "vit": {"model_type": "vit", **SMALL, "image_size": 32},
}
REMOTE = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
REFUSED = {
    "remote": ({"model_type": "own", "auto_map": REMOTE}, "remote code is never run"),
    "future": ({"model_type": "llama99"}, "pip install --upgrade transformers"),
    "tokenizer": ({"model_max_length": 512}, "has no model_type"),
    "uneven": ({"model_type": "bert", "hidden_size": 10, "num_attention_heads": 3}, "cannot build"),
    "negative": ({"model_type": "gpt2", "n_layer": -1}, "from 0 to 10000 layers"),
    "speech": ({"model_type": "wav2vec2", **SMALL}, "takes input_values"),
}
SEVENTY_BILLION = {"model_type": "llama", "hidden_size": 8192, "intermediate_size": 28672}
SEVENTY_BILLION |= {"num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8}


@pytest.fixture(scope="module")
def configs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("configs")
    others = {"70b": SEVENTY_BILLION, "tied": {"model_type": "gpt2", "n_layer": 6, "n_embd": 12}}
    for name, config in (TRAINED | others | {k: v for k, (v, _) in REFUSED.items()}).items():
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(config))
        (folder / name / "own.py").write_text(f"open('{folder}/ran', 'w')")
    (folder / "notepad.json").write_text(json.dumps(TRAINED["llama"], indent=1), "utf-16")
    return folder


@pytest.mark.slow
def test_a_config_as_transformers_itself_saves_it(tmp_path):
    mamba = {"model_type": "mamba2", "hidden_size": 64, "num_heads": 8, "head_dim": 16}
    mamba |= {"n_groups": 1, "state_size": 16, "num_hidden_layers": 2, "vocab_size": 256}
    mamba |= {"time_step_limit": [0.0, {"__float__": "Infinity"}]}
    (tmp_path / "config.json").write_text(
        json.dumps(mamba | {"architectures": ["FSDPMamba2ForCausalLM"]})
    )
    sizes = gradient_tensors(str(tmp_path))[1]
    assert (len(sizes), 4 * sum(sizes)) == (21, 356_544)


@pytest.fixture(scope="module")
def no_hub(tmp_path_factory):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        place = f"http://127.0.0.1:{closed.getsockname()[1]}"
        yield {"HF_ENDPOINT": place, "HF_HOME": str(tmp_path_factory.mktemp("cache"))}


@pytest.fixture(scope="module")
def ends(configs, no_hub):
    runs = {name: f"--model {configs / name} {QUICK}" for name in [*TRAINED, *REFUSED, "70b"]}
    runs |= {name: f"{runs[name]} --strategy allreduce,fsdp" for name in TRAINED}
    runs["too long"] = f"{runs['llama']} --sequence-length 25"
    runs["too long for roberta"] = f"{runs['roberta']} --sequence-length 23"
    runs["notepad"] = f"--model {configs}/notepad.json {QUICK}"
    runs["tied"] = f"--model {configs}/tied/config.json {QUICK} --sequence-length 2"
    runs["tied in bench"] = f"bench --model {configs}/tied --backend cpu --steps 1"
    runs["unreachable"] = ("--model someone/something", "no_backoff")
    runs["no folder"] = f"--model {configs}/lama"
    return train_together(mpirun(2), runs, no_hub)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "length"),
    [
        *((name, 24) for name in ("llama", "opt", "bert", "experts", "classifier")),
        *(("roberta", 22), ("t5", 128), ("vit", "")),
    ],
)
def test_each_kind_trains_alike_under_ddp_and_fsdp(ends, name, length):
    ddp, fsdp = ends[name].ok().rows
    for row in (ddp, fsdp):
        assert (row["model"], row["precision"], row["status"]) == (name, "fp32", "ok")
        assert row["sequence_length"] == str(length)
    assert float(fsdp["loss"]) == pytest.approx(float(ddp["loss"]), rel=0.05)


@pytest.mark.slow
def test_a_config_saved_as_utf_16_is_the_same_model(ends):
    clean, saved = (ends[name].ok().rows[0] for name in ("llama", "notepad"))
    assert (saved["gradient_bytes"], saved["parameters"]) == (
        clean["gradient_bytes"],
        clean["parameters"],
    )
    assert saved["parameters"] != ends["bert"].rows[0]["parameters"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "message"),
    [
        *((name, message) for name, (_, message) in REFUSED.items()),
        ("too long", "at most 24 tokens, not 25"),
        ("too long for roberta", "at most 22 tokens, not 23"),
        ("70b", "Use a smaller model"),
        ("unreachable", "it cannot be reached"),
        ("no folder", "No such file"),
    ],
)
def test_refusals(ends, configs, name, message):
    assert message in ends[name].error()
    assert not (configs / "ran").exists()


@pytest.mark.slow
def test_both_programs_count_tied_weights_once(ends):
    def gpt2_bytes(width):
        return 4 * ((50257 + 1024) * width + 6 * (12 * width**2 + 13 * width) + 2 * width)

    assert gpt2_bytes(768) == 327_650_304  # distilgpt2's, of which this is a narrow copy
    (row,) = ends["tied in bench"].ok().rows
    assert (row["workload"], row["tensors"], int(row["size_bytes"])) == (
        "tied",
        "76",
        gpt2_bytes(12),
    )
    assert ends["tied"].ok().column("gradient_bytes") == [str(gpt2_bytes(12))]


@pytest.mark.slow
def test_seventy_billion_parameters_are_skipped_with_advice(configs, no_hub):
    finished = bench(f"--model {configs}/70b --backend cpu --dtype float64,int64", env=no_hub)
    assert "--max-count" in finished.error()
    found = {(row["status"], row["tensors"], row["size_bytes"]) for row in finished.rows}
    assert found == {("skipped", "723", str(8 * 68_976_648_192))}


@pytest.mark.slow
@pytest.mark.parametrize("program", [bench, train])
def test_without_transformers(program):
    error = program("--model gpt2", env=hiding("transformers")).error()
    assert error.endswith("pip install transformers")


def test_names(tmp_path):
    snapshot = tmp_path / "models--owner--name" / "snapshots" / "0abc"
    snapshot.mkdir(parents=True)
    for model in ("owner/name", snapshot, snapshot / "config.json"):
        assert is_hugging_face(str(model)) and short_name(str(model)) == "owner/name"
    assert not any(map(is_hugging_face, ("ResNet51", "a/b.safetensors", "a/b.keras")))
