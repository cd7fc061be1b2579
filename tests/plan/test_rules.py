"""The calls of each rule equal those of a real step on Gloo, in number, bytes, dtype and ranks."""

import json
from collections import Counter

import pytest

from tests.support.layout_cases import LLAMA, MIXTRAL, LayoutCase
from tests.support.running import run

pytestmark = pytest.mark.slow

ALONE = ("dp=2", "fsdp=2", "tp=2", "sp=2", "pp=2")
MIXED = {"dtype": "bfloat16"}
TIED = LLAMA | {"tie_word_embeddings": True}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 24, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
DEEPSEEK = LLAMA | LATENT | {"model_type": "deepseek_v3", "v_head_dim": 8, "num_key_value_heads": 4}
DEEPSEEK |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
DEEPSEEK |= {"moe_intermediate_size": 32, "first_k_dense_replace": 1}
CASES = {
    **{f"Llama {layout}": LayoutCase(LLAMA, layout) for layout in ALONE},
    **{f"Mixtral {layout}": LayoutCase(MIXTRAL, layout) for layout in (*ALONE, "ep=2")},
    **{
        f"Llama {layout}": LayoutCase(LLAMA, layout, MIXED)
        for layout in ("tp=2,fsdp=2", "fsdp=2,dp=2", "sp=2,fsdp=2", "sp=2,pp=2", "fsdp=2,pp=2")
    },
    **{
        f"Mixtral {layout}": LayoutCase(MIXTRAL, layout, MIXED)
        for layout in ("ep=2,fsdp=4", "tp=2,ep=4", "sp=2,ep=2,dp=2", "ep=2,dp=4", "ep=2,pp=2")
    },
    "accumulation": LayoutCase(LLAMA, "fsdp=2,dp=2", {"micro_batches": 3}),
    "checkpointing": LayoutCase(MIXTRAL, "tp=2,ep=4", {"recomputes": True}),
    "padded shards": LayoutCase(LLAMA | {"vocab_size": 255, "intermediate_size": 99}, "fsdp=4"),
    "fewer experts than shards": LayoutCase(MIXTRAL | {"num_local_experts": 2}, "fsdp=4"),
    "one expert on two shards": LayoutCase(MIXTRAL | {"num_local_experts": 2}, "ep=2,fsdp=4"),
    "middle stages": LayoutCase(LLAMA | {"num_hidden_layers": 4}, "pp=4"),
    "tied": LayoutCase(TIED, "sp=2,fsdp=2"),
    "tied across stages": LayoutCase(TIED, "fsdp=2,pp=2"),
    "skew": LayoutCase(MIXTRAL, "ep=2", {"skew": 3}),
    "Qwen2's biases": LayoutCase(LLAMA | {"model_type": "qwen2"}, "tp=2,fsdp=2"),
    "Qwen3's norms": LayoutCase(
        LLAMA | {"model_type": "qwen3", "head_dim": 8}, "tp=2,fsdp=2", MIXED
    ),
    "Gemma's embedding": LayoutCase(TIED | {"model_type": "gemma2", "head_dim": 8}, "sp=2"),
    "Phi-3's fused layers": LayoutCase(LLAMA | {"model_type": "phi3"}, "tp=2"),
    "DeepSeek's latent attention": LayoutCase(DEEPSEEK, "tp=2,ep=2"),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("layouts")
    (folder / "cases.json").write_text(json.dumps(CASES))
    run(f"python -m tests.programs.layout_steps {folder}", {"GLOO_SOCKET_IFNAME": "lo"}).ok()
    return folder


@pytest.mark.parametrize("name", CASES)
def test_the_calls_equal_those_of_a_real_step(folder, name):
    ranks = CASES[name].parsed()[0].ranks
    for rank in range(1 if name == "skew" else ranks):  # The plan has the busiest rank's calls.
        seen = json.loads((folder / f"{rank}-of-{ranks}.json").read_text())[name]
        real = Counter({(*call[:3], tuple(call[3])): n for call, n in seen if len(call[3]) > 1})
        assert real and CASES[name].planned_calls(folder, rank) == real
