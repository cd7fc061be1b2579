"""GPT and BERT, each with its language-model head tied to its embeddings."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from model_bench.catalog import TransformerConfig

_INITIAL_STDDEV = 0.02


class LanguageModel(nn.Module):
    """A GPT, or a BERT if the config is bidirectional. It returns each token's logits."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        width, self.is_bidirectional = config.width, config.is_bidirectional
        self.tokens = nn.Embedding(config.vocabulary, width)
        self.positions = nn.Embedding(config.positions, width)
        self.dropout = nn.Dropout(config.dropout)
        self.blocks = nn.ModuleList(_Block(config) for _ in range(config.layers))
        self.last_norm = nn.LayerNorm(width)
        self.bias: nn.Parameter | None = None
        if config.is_bidirectional:
            self.segments, self.first_norm = nn.Embedding(2, width), nn.LayerNorm(width)
            self.transform = nn.Linear(width, width)
            self.bias = nn.Parameter(torch.zeros(config.vocabulary))
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                nn.init.normal_(module.weight, std=_INITIAL_STDDEV)
            if isinstance(module, nn.Linear):
                nn.init.zeros_(module.bias)

    def forward(self, tokens: Tensor, segments: Tensor | None = None) -> Tensor:
        hidden = self.tokens(tokens) + self.positions.weight[: tokens.shape[1]]
        if self.is_bidirectional:
            hidden = self.first_norm(hidden + self.segments(segments))
        hidden = self.dropout(hidden)
        for block in self.blocks:
            hidden = block(hidden)
        if self.is_bidirectional:
            hidden = functional.gelu(self.transform(hidden))
        return functional.linear(self.last_norm(hidden), self.tokens.weight, self.bias)


class _Block(nn.Module):
    """Attention and a feed-forward network. BERT normalizes after each, and GPT before."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        width, self.is_bidirectional = config.width, config.is_bidirectional
        feed_forward = (nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.sublayers = nn.ModuleList([_Attention(config), nn.Sequential(*feed_forward)])
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in self.sublayers)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, hidden: Tensor) -> Tensor:
        for sublayer, norm in zip(self.sublayers, self.norms, strict=True):
            if self.is_bidirectional:
                hidden = norm(hidden + self.dropout(sublayer(hidden)))
            else:
                hidden = hidden + self.dropout(sublayer(norm(hidden)))
        return hidden


class _Attention(nn.Module):
    """Multi-head self-attention. In a GPT, a token cannot attend to those after it."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config = config
        self.qkv = nn.Linear(config.width, 3 * config.width)
        self.projection = nn.Linear(config.width, config.width)

    def forward(self, hidden: Tensor) -> Tensor:
        config = self.config
        by_head = self.qkv(hidden).unflatten(2, (3, config.heads, -1))
        query, key, value = by_head.permute(2, 0, 3, 1, 4)
        dropout = config.dropout if self.training else 0
        mixed = functional.scaled_dot_product_attention(
            query, key, value, dropout_p=dropout, is_causal=not config.is_bidirectional
        )
        output: Tensor = self.projection(mixed.transpose(1, 2).flatten(2))
        return output
