"""Layouts, and the models that they are refused for."""

import pytest

from allreduce_bench.errors import BadInput
from allreduce_bench.plan.layout import parse_layout, require_suitable, suitable_layouts
from allreduce_bench.plan.model import read_model
from allreduce_bench.plan.placement import Placement
from allreduce_bench.replay.fitting import Grouping
from tests.support.layout_cases import LLAMA, MIXTRAL, saved_config


@pytest.mark.parametrize(
    ("text", "meaning", "ranks"),
    [
        ("FSDP = 2, tp=4", "tp=4,fsdp=2", 8),
        ("tp=2,sp", "tp=2,sp=2", 2),
        ("sp=2", "tp=2,sp=2", 2),
        ("ep=8", "ep=8,fsdp=8", 8),
        ("ep=8,tp=2 pp=3", "tp=2,ep=8,fsdp=4,pp=3", 24),
        ("ep=2,dp=4", "ep=2,dp=4", 4),
    ],
)
def test_what_a_layout_means(text, meaning, ranks):
    assert (str(parse_layout(text)), parse_layout(text).ranks) == (meaning, ranks)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "unknown dimension"),
        ("cp=2", "unknown dimension 'cp'"),
        ("tp=0", "bad layout"),
        ("tp=2,tp=4", "each size once"),
        ("tp=4,sp=2", "one size"),
        ("sp", "one size"),
        ("dp=9999999", "more than the limit"),
    ],
)
def test_bad_layouts(text, message):
    with pytest.raises(BadInput, match=message):
        parse_layout(text)


def test_groups_and_the_hosts_that_they_cross():
    placement = Placement.filling(12, 4)
    assert placement.members(Grouping(3, 2)).tolist() == [
        [0, 2, 4],
        [1, 3, 5],
        [6, 8, 10],
        [7, 9, 11],
    ]
    assert placement.hosts_by_group(Grouping(3)).tolist() == [1, 2, 2, 1]
    assert Placement([*"abab"]).hosts_by_group(Grouping(2, 2)).tolist() == [1, 1]
    for grouping in placement.groupings():
        for group in placement.members(grouping).tolist():
            assert len({*map(grouping.group_of, group)}) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "layout", "ranks", "reason", "nearest"),
    [
        (LLAMA, "tp=4", 4, "tp=4 does not divide the 2 key and value heads", "tp=2,"),
        (LLAMA, "pp=4", 4, "pp=4 does not divide the 2 layers", "pp=2"),
        (LLAMA, "tp=2,fsdp=3", 8, "it takes 6 ranks, and there are 8", "tp=2,fsdp=4"),
        (LLAMA, "ep=2", 2, "has no experts", "fsdp=2"),
        (MIXTRAL, "ep=3,fsdp=6", 6, "ep=3 does not divide the 4 experts", "ep=2,fsdp=6"),
        (LLAMA | {"model_type": "phi3"}, "sp=2", 2, "colwise and rowwise", "tp=2"),
        (LLAMA | {"intermediate_size": 99}, "tp=2", 2, "99 features of mlp.gate_proj", "p=2"),
    ],
)
def test_a_layout_is_refused_with_the_nearest_that_works(
    tmp_path, config, layout, ranks, reason, nearest
):
    model = read_model(saved_config(tmp_path, config))
    with pytest.raises(BadInput, match=f"{reason}.*nearest that can, .*{nearest}") as refusal:
        require_suitable(parse_layout(layout), model, ranks, 16)
    advised = parse_layout(str(refusal.value).partition("that can, ")[2].partition(", or")[0])
    assert advised in suitable_layouts(model, ranks, 16)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({"model_type": "gpt2", "n_layer": 1}, "GPT2LMHeadModel"),
        ({"model_type": "mamba", "num_hidden_layers": 1}, "MambaForCausalLM"),
        ({"model_type": "bert", "architectures": ["BertForMaskedLM"]}, "BertForMaskedLM"),
        (LLAMA | {"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
    ],
)
def test_an_architecture_without_rules_is_refused_by_name(tmp_path, config, name):
    with pytest.raises(BadInput, match=f"do not cover .*{name}"):
        read_model(saved_config(tmp_path, config))


@pytest.mark.slow
def test_a_size_that_the_config_lacks_is_not_guessed(tmp_path):
    config = {key.replace("num_hidden", "n"): value for key, value in LLAMA.items()}
    with pytest.raises(BadInput, match="lacks num_hidden_layers"):
        read_model(saved_config(tmp_path, config))
