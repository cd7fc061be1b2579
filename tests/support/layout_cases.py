"""Tiny models and layouts, and the calls that `plan` says their ranks make."""

import json
from collections import Counter
from typing import NamedTuple

from allreduce_bench.plan.layout import parse_layout
from allreduce_bench.plan.model import read_model
from allreduce_bench.plan.placement import Placement
from allreduce_bench.plan.rules import TIED, step_calls
from allreduce_bench.plan.stage import Stage, Step

LLAMA = {
    **{"model_type": "llama", "vocab_size": 256, "hidden_size": 64, "intermediate_size": 128},
    **{"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2},
    **{"tie_word_embeddings": False, "pad_token_id": 0},
}
MIXTRAL = LLAMA | {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}
LLAMA_70B = LLAMA | {
    **{"vocab_size": 128256, "hidden_size": 8192, "intermediate_size": 28672},
    **{"num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8},
    "max_position_embeddings": 8192,
}


def saved_config(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder / "config.json")


class LayoutCase(NamedTuple):
    config: dict
    layout: str
    step: dict = {}  # noqa: RUF012

    def parsed(self):
        layout = parse_layout(self.layout)
        usual = {"batch_size": 2, "sequence_length": 16, "dtype": "float32"}
        return layout, Step(**usual | {"micro_batches": 4 if layout.pp > 1 else 1} | self.step)

    def planned_calls(self, folder, rank):
        """Counts a rank's calls by name, dtype, bytes and ranks, as `CallRecorder` does."""
        (layout, step), calls = self.parsed(), Counter()
        model, placement = (
            read_model(saved_config(folder, self.config)),
            Placement([0] * layout.ranks),
        )
        stage = Stage(model, layout, step, rank * layout.pp // layout.ranks)
        for planned, count in step_calls(stage).items():
            (ranks,) = (g for g in placement.members(planned.grouping).tolist() if rank in g)
            if planned.dimension == TIED:
                ranks = [ranks[0] % (layout.ranks // layout.pp)]
                ranks.append(ranks[0] + layout.ranks - layout.ranks // layout.pp)
            name, dtype, _ = planned.call.kind
            calls[
                name.replace("alltoallv", "alltoall"), dtype, planned.call.size_bytes, tuple(ranks)
            ] += count
        return calls
