import json
import math
import shutil

import pytest

from allreduce_bench.cases.models import model_tensors, needs_transformers
from allreduce_bench.commands.benchmark import Measure
from tests.support.running import in_process
from tests.support.threads import job_on_threads

INDEX = "model.safetensors.index.json"
FIRST, SECOND = (f"model-0000{number}-of-00002.safetensors" for number in (1, 2))
ITEM_BYTES = {"F32": 4, "BF16": 2, "F8_E4M3": 1, "I8": 1, "U8": 1, "I32": 4, "I64": 8, "C64": 8}
POINTER = "version https://git-lfs.github.com/spec/v1\n"


def save(path, tensors):
    """Each tensor is a shape, or a dtype and a shape. The data is a hole in the file."""
    header, end = {}, 0
    for name, tensor in tensors.items():
        dtype, shape = tensor if isinstance(tensor, tuple) else ("F32", tensor)
        start, end = end, end + math.prod(shape) * ITEM_BYTES[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
    return path


def write_index(folder, listed, encoding="utf-8"):
    text = json.dumps({"weight_map": listed}, indent=1)
    (folder / INDEX).write_text(text, encoding, newline="\r\n")


def read(path):
    notes = []
    assert not needs_transformers(str(path))
    return *model_tensors(str(path), notes.append), notes


def refusal(path):
    return in_process("--model", path).error()


@pytest.fixture
def sharded(tmp_path):
    folder = tmp_path / "tiny"
    folder.mkdir()
    save(folder / FIRST, {"a.weight": [8, 4]})
    save(folder / SECOND, {"b.weight": [4, 4]})
    write_index(folder, {"b.weight": SECOND, "a.weight": FIRST})
    return folder


WHOLE = ("tiny", [32, 16], ["tiny: read all 2 shards"])
PARAMETERS = {
    "h.0.attn.c_attn.bias": [12],
    "h.0.attn.c_proj.bias": [4],
    "h.1.attn.bias": [4],
    "h.0.attn.relative_attention_bias.weight": [4, 4],
    "h.0.attn.relative_position_bias_table": [4, 4],
    "h.0.attn.q_scale": [4],
    "conv.bias": [1, 1, 4, 4],
    "conv.weight_g": [4, 1],
    "conv.weight_v": [4, 2],
    "embeddings.mask_token": [1, 1, 4],
    "embeddings.position_embeddings.weight": [8, 4],
    "fc_mean": [4],
    "running_mean.weight": [4],
    "logit_scale": [],
    "norm.scale": [4],
    "fp8.weight": ("F8_E4M3", [4, 4]),
    "int8.weight": ("I8", [4, 4]),
}
BUFFERS = {
    "norm.running_mean": [4],
    "norm.running_var": [4],
    "norm.num_batches_tracked": ("I64", []),
    "bn/moving_variance:0": [4],
    "batch_stats.bn.mean": [4],
    "h.0.attn.bias": [1, 1, 8, 8],
    "h.0.attn.masked_bias": [],
    "h.0.attention.bias": ("U8", [1, 1, 8, 8]),
    "h.0.att.mask": [8, 8],
    "h.0.attn.k_scale": [],
    "rotary_emb.inv_freq": ("BF16", [4]),
    "rotary_emb.cos_cached": [8, 4],
    "freqs_cis": ("C64", [8, 4]),
    "embeddings.position_ids": [1, 8],
    "encoder.embed_positions.weights": [8, 4],
    "final_logits_bias": [1, 8],
    "fp8.weight_scale_inv": [1, 1],
    "fp8.input_scale": [],
    "fp8.scale": [4],
    "int8.SCB": [4],
}


@pytest.mark.parametrize("buffer", BUFFERS)
def test_a_buffer_is_left_out_and_parameters_like_it_stay(tmp_path, buffer):
    path = save(tmp_path / "m.safetensors", PARAMETERS | {buffer: BUFFERS[buffer]})
    _, counts, (note,) = read(path)
    shapes = [tensor[1] if isinstance(tensor, tuple) else tensor for tensor in PARAMETERS.values()]
    assert counts == list(map(math.prod, shapes))
    assert note.startswith("m.safetensors: left out 1 buffer, such as")


def test_distilgpt2(tmp_path):
    tensors = {"wte.weight": [50257, 768], "wpe.weight": [1024, 768]}
    tensors |= {"ln_f.weight": [768], "ln_f.bias": [768]}
    layers = {"ln_1": [768], "attn.c_attn": [768, 2304], "attn.c_proj": [768, 768]}
    layers |= {"ln_2": [768], "mlp.c_fc": [768, 3072], "mlp.c_proj": [3072, 768]}
    for block in range(6):
        tensors[f"h.{block}.attn.bias"] = [1, 1, 1024, 1024]
        for name, shape in layers.items():
            tensors |= {f"h.{block}.{name}.weight": shape, f"h.{block}.{name}.bias": shape[-1:]}
    _, counts, (note,) = read(save(tmp_path / "model.safetensors", tensors))
    assert (len(counts), 4 * sum(counts)) == (76, 327_650_304)
    assert "left out 6 buffers" in note


def test_a_run_says_what_it_left_out(tmp_path):
    tensors = {"proj.weight": [4, 4], "norm.weight": [4], "norm.bias": [4]}
    path = save(tmp_path / "m.safetensors", tensors | BUFFERS | {"fp8.scale": ("I64", [])})
    finished = job_on_threads(Measure, f"--model {path} --backend cpu --steps 1").ok()
    assert f"# m.safetensors: left out {len(BUFFERS)} buffers" in finished.out
    assert [(row["tensors"], row["size_bytes"]) for row in finished.rows] == [("3", "96")]


def test_a_complex_weight_is_two_numbers(tmp_path):
    assert read(save(tmp_path / "m.safetensors", {"w": ("C64", [3])}))[1:] == ([6], [])


@pytest.mark.parametrize(("is_tied", "counts"), [(True, [32]), (False, [32, 32])])
def test_tied_weights_count_once(tmp_path, is_tied, counts):
    names = ["shared", "encoder.embed_tokens", "decoder.embed_tokens", "lm_head"]
    save(tmp_path / "model.safetensors", {f"{name}.weight": [8, 4] for name in names})
    (tmp_path / "config.json").write_text(json.dumps({"tie_word_embeddings": is_tied}))
    _, found, (note,) = read(tmp_path)
    assert found == counts and f"left out {4 - len(counts)} tied weights" in note


@pytest.mark.parametrize(
    "packed",
    [
        {"fc.qweight": ("I32", [1, 8]), "fc.scales": [1, 8]},
        {"fc.weight": ("U8", [32, 1])},
        {"fc.weight": ("BF16", [16, 1]), "fc.weight.absmax": [1]},
        {"experts.down_proj_blocks": ("U8", [2, 16])},
    ],
)
def test_packed_weights_are_refused(tmp_path, packed):
    error = refusal(save(tmp_path / "m.safetensors", {"norm.weight": [8]} | packed))
    assert "is quantized" in error and "config.json" in error


@pytest.mark.parametrize("given", ["", INDEX, FIRST, SECOND])
def test_any_part_of_a_sharded_checkpoint_gives_the_whole(sharded, given):
    assert read(sharded / given) == WHOLE


@pytest.mark.parametrize("given", ["", FIRST, SECOND])
def test_shards_with_no_index(sharded, given):
    (sharded / INDEX).unlink()
    (sharded / f"._{FIRST}").write_text("macOS leaves these")
    assert read(sharded / given) == WHOLE


@pytest.mark.parametrize(
    ("pattern", "numbers"),
    [
        ("m-{}-of-11.safetensors", range(1, 12)),
        ("m-{:05}-of-000011.fp16.safetensors", range(1, 12)),
        ("m-{:05}-of-00002.safetensors", range(3)),
        ("m_{:05}_of_00002.safetensors", range(1, 3)),
    ],
)
def test_other_numberings(tmp_path, pattern, numbers):
    for number in numbers:
        last = save(tmp_path / pattern.format(number), {f"w{number}": [number + 1]})
    assert read(last)[1] == read(tmp_path)[1] == [number + 1 for number in numbers]


def test_a_series_from_0_ends_where_its_index_says(tmp_path):
    listed = {f"w{number}": f"m-0000{number}-of-00002.safetensors" for number in (0, 1)}
    for tensor, file in listed.items():
        save(tmp_path / file, {tensor: [3]})
    assert "m-00002-of-00002.safetensors is missing" in refusal(tmp_path)
    write_index(tmp_path, listed)
    assert read(tmp_path)[1] == [3, 3]


def test_one_ranks_part_does_not_pass_for_the_model_in_silence(tmp_path):
    first, second = (save(tmp_path / f"model{n}-mp2.safetensors", {"w": [2]}) for n in (0, 1))
    _, counts, (note,) = read(first)
    assert counts == [2] and second.name in note


def test_berts_tied_bias_counts_once(tmp_path):
    tensors = {"cls.predictions.bias": [8], "cls.predictions.decoder.bias": [8]}
    assert read(save(tmp_path / "m.safetensors", tensors))[1] == [8]


def test_a_shard_that_only_its_index_gives_away(tmp_path):
    save(tmp_path / "layers.safetensors", {"a": [2]})
    save(tmp_path / "outside.safetensors", {"b": [3]})
    write_index(tmp_path, {"a": "layers.safetensors", "b": "outside.safetensors"})
    assert read(tmp_path / "outside.safetensors")[1] == [2, 3]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_saved_on_windows(sharded, encoding):
    write_index(sharded, {"a.weight": FIRST, "b.weight": f".\\{SECOND}"}, encoding)
    assert read(sharded) == WHOLE


@pytest.mark.parametrize("given", ["", INDEX, FIRST])
def test_a_snapshot_in_the_hubs_cache(sharded, tmp_path, given):
    blobs = shutil.copytree(sharded, tmp_path / "models--owner--name" / "blobs")
    snapshot = blobs.parent / "snapshots" / "0abc"
    snapshot.mkdir(parents=True)
    for number, blob in enumerate(list(blobs.iterdir())):
        (snapshot / blob.name).symlink_to(f"../../blobs/{number}")
        blob.rename(blobs / str(number))
    assert read(snapshot / given)[:2] == ("owner/name", [32, 16])


@pytest.mark.parametrize("given", ["", FIRST])
@pytest.mark.parametrize("index", ["whole", "partial", None])
def test_a_missing_shard_is_named(sharded, given, index):
    (sharded / SECOND).unlink()
    if index == "partial":
        write_index(sharded, {"a.weight": FIRST})
    elif index is None:
        (sharded / INDEX).unlink()
    assert f"{SECOND} is missing" in refusal(sharded / given)


@pytest.mark.parametrize(
    "name", ["../out.safetensors", "..\\out.safetensors", "{}/out.safetensors"]
)
def test_an_index_cannot_lead_out_of_its_folder(sharded, tmp_path, name):
    save(tmp_path / "out.safetensors", {"w": [4]})
    write_index(sharded, {"w": name.format(tmp_path)})
    assert "not a file in its folder" in refusal(sharded)


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        (INDEX, "{", "is not JSON"),
        (INDEX, "[]", "no weight_map"),
        (INDEX, '{"weight_map": {"a": 1}}', "no weight_map"),
        (INDEX, '{"weight_map": {"a": "pytorch_model.bin"}}', "not a .safetensors file"),
        (INDEX, json.dumps({"weight_map": {"c": FIRST}}), f"{FIRST} lacks 'c'"),
        (INDEX, POINTER, "git lfs pull"),
        (SECOND, POINTER, f"{SECOND} is a Git LFS pointer"),
        (SECOND, "", f"{SECOND} is cut short"),
    ],
)
def test_a_damaged_checkpoint(sharded, file, content, cause):
    (sharded / file).write_text(content)
    assert cause in refusal(sharded)


def test_shards_that_overlap(sharded):
    save(sharded / SECOND, {"a.weight": [8, 4], "b.weight": [4, 4]})
    assert "not the parts of one model" in refusal(sharded)


def test_a_folder_of_several_checkpoints(sharded):
    other = save(sharded / "consolidated.safetensors", {"w": [48]})
    assert read(sharded) == WHOLE
    assert read(other) == ("consolidated.safetensors", [48], [])
    (sharded / INDEX).unlink()
    assert "holds 2 checkpoints" in refusal(sharded)


def test_weights_come_before_a_config(sharded):
    (sharded / "config.json").write_text('{"model_type": "llama"}')
    assert read(sharded) == WHOLE
    assert needs_transformers(str(sharded / "config.json"))
    for name in (FIRST, SECOND, INDEX):
        (sharded / name).unlink()
    assert needs_transformers(str(sharded))


def test_a_wrong_path_is_not_blamed_on_transformers(tmp_path, monkeypatch):
    missing = "allreduce_bench.frameworks.transformers.transformers_missing"
    monkeypatch.setattr(missing, lambda: "pip install transformers")
    assert "holds no .safetensors file and no config.json" in refusal(tmp_path)
    assert "No such file" in refusal(tmp_path / "absent")
    assert "there is no file" in refusal(tmp_path / "absent.safetensors")
    (tmp_path / "model.pt").touch()
    assert "not a .safetensors file" in refusal(tmp_path / "model.pt")
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    assert "pip install transformers" in refusal(tmp_path)
