import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file

from allreduce_bench.cases.algorithms import parse_algorithms
from allreduce_bench.cases.case import Case
from allreduce_bench.cases.collectives import COLLECTIVES
from allreduce_bench.cases.fusion import Fusion
from allreduce_bench.cases.models import model_tensors
from allreduce_bench.cases.sizes import parse_sizes
from allreduce_bench.errors import BadInput


@pytest.mark.parametrize(
    ("text", "sizes"),
    [
        ("4:32", [4, 8, 16, 32]),
        ("4:100:x4", [4, 16, 64]),
        ("1K,1.5M", [1024, 1572864]),
        ("1k, 1KB,1KiB ,1024B", [1024]),
        ("1:4:x1.1,2G", [1, 2, 3, 4, 1 << 31]),
    ],
)
def test_sizes(text, sizes):
    assert parse_sizes(text) == sizes


@pytest.mark.parametrize(
    "text",
    ["", "0", "-4", "1.5", "4Q", "1e3", "nan", "8:4", "4:8:2", "4:8:x1", "1K,", "1:1T:x1.0001"],
)
def test_bad_sizes(text):
    with pytest.raises(BadInput):
        parse_sizes(text)


def test_rules_have_one_spelling():
    assert parse_algorithms("Tree:32768/RING,tree:32KiB/ring,shm") == ["tree:32K/ring", "shm"]


@pytest.mark.parametrize("text", ["tree:32K", "tree/ring", "tree:2K/star:1K/ring", "fast"])
def test_bad_rules(text):
    with pytest.raises(BadInput):
        parse_algorithms(text)


@pytest.mark.parametrize(
    ("name", "factor", "size", "inputs", "outputs"),
    [
        ("allreduce", 1.5, 1000, 250, 250),
        ("broadcast", 1, 1000, 250, 250),
        ("reduce", 1, 1000, 250, 250),
        ("sendrecv", 1, 1000, 250, 250),
        ("allgather", 0.75, 960, 60, 240),
        ("reduce_scatter", 0.75, 960, 240, 60),
        ("alltoall", 0.75, 960, 240, 240),
    ],
)
def test_size_rules_and_bus_factors_on_four_ranks(name, factor, size, inputs, outputs):
    case = Case(collective=COLLECTIVES[name]).sized([1002], 4)
    assert (case.collective.bus_factor(4), case.size_bytes) == (factor, size)
    assert (case.input_counts(4), case.output_counts(4)) == ([inputs], [outputs])


@pytest.mark.parametrize(
    ("fusion", "counts"),
    [
        (Fusion(), (1, 2, 50, 3, 4)),
        (Fusion("all"), (60,)),
        (Fusion("buckets", 28), (3, 50, 7)),
        (Fusion("packs", 7), (8, 8, 8, 8, 8, 8, 12)),
        (Fusion("small", 12), (6, 50, 4)),
    ],
)
def test_packings(fusion, counts):
    assert fusion.apply([1, 2, 50, 3, 4], 4) == counts


@given(
    st.lists(st.integers(1, 999), min_size=1),
    st.sampled_from(["all", "buckets", "packs", "small"]),
    st.integers(1, 5000),
)
def test_packing_loses_nothing_and_leaves_no_buffer_empty(counts, kind, amount):
    packed = Fusion(kind, amount).apply(counts, 4)
    assert sum(packed) == sum(counts)
    assert min(packed) > 0


@pytest.mark.parametrize(
    ("model", "tensors", "size"),
    [
        ("resnet50", 214, 102_334_368),
        ("ResNet101", 418, 178_407_328),
        ("VGG16", 32, 553_430_176),
        ("InceptionV3", 190, 95_269_408),
        ("MobileNetV2", 158, 14_019_488),
        ("bert", 199, 4 * 109_482_240),
    ],
)
def test_known_models(model, tensors, size):
    counts = model_tensors(model)[1]
    assert (len(counts), 4 * sum(counts)) == (tensors, size)


def test_safetensors_gives_only_what_has_a_gradient(tmp_path):
    path = tmp_path / "tiny.safetensors"
    arrays = {"w": np.ones((3, 5), "f4"), "b": np.ones(7, "f2"), "ids": np.ones(9, "i8")}
    save_file(arrays | {"empty": np.ones(0, "f4")}, path)
    name, counts = model_tensors(str(path))
    assert (name, sorted(counts)) == ("tiny.safetensors", [7, 15])


@pytest.mark.parametrize("content", [b"", b"version https://git-lfs", b"\xff" * 64])
def test_a_broken_safetensors_file_is_named(tmp_path, content):
    (tmp_path / "m.safetensors").write_bytes(content)
    with pytest.raises(BadInput, match=r"m\.safetensors"):
        model_tensors(str(tmp_path / "m.safetensors"))
