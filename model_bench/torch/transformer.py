"""GPT and BERT, each with its language-model head tied to its embeddings."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional

from model_bench.catalog import Transformer

_INITIAL_DEVIATION = 0.02


class LanguageModel(nn.Module):  # type: ignore[misc]
    def __init__(self, shape: Transformer) -> None:
        super().__init__()
        width, self.is_masked = shape.width, shape.is_masked
        self.tokens = nn.Embedding(shape.vocabulary, width)
        self.positions = nn.Embedding(shape.positions, width)
        self.dropout = nn.Dropout(shape.dropout)
        self.blocks = nn.ModuleList(_Block(shape) for _ in range(shape.layers))
        self.last_norm, self.bias = nn.LayerNorm(width), None
        if shape.is_masked:
            self.segments, self.first_norm = nn.Embedding(2, width), nn.LayerNorm(width)
            self.transform = nn.Linear(width, width)
            self.bias = nn.Parameter(torch.zeros(shape.vocabulary))
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                nn.init.normal_(module.weight, std=_INITIAL_DEVIATION)
            if isinstance(module, nn.Linear):
                nn.init.zeros_(module.bias)

    def forward(self, tokens: Any, segments: Any = None) -> Any:
        hidden = self.tokens(tokens) + self.positions.weight[: tokens.shape[1]]
        if self.is_masked:
            hidden = self.first_norm(hidden + self.segments(segments))
        hidden = self.dropout(hidden)
        for block in self.blocks:
            hidden = block(hidden)
        if self.is_masked:
            hidden = functional.gelu(self.transform(hidden))
        return functional.linear(self.last_norm(hidden), self.tokens.weight, self.bias)


class _Block(nn.Module):  # type: ignore[misc]
    def __init__(self, shape: Transformer) -> None:
        super().__init__()
        width, self.is_masked = shape.width, shape.is_masked
        widening = (nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.parts = nn.ModuleList([_Attention(shape), nn.Sequential(*widening)])
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in self.parts)
        self.dropout = nn.Dropout(shape.dropout)

    def forward(self, hidden: Any) -> Any:
        for part, norm in zip(self.parts, self.norms, strict=True):
            if self.is_masked:
                hidden = norm(hidden + self.dropout(part(hidden)))
            else:
                hidden = hidden + self.dropout(part(norm(hidden)))
        return hidden


class _Attention(nn.Module):  # type: ignore[misc]
    def __init__(self, shape: Transformer) -> None:
        super().__init__()
        self.shape = shape
        self.inward = nn.Linear(shape.width, 3 * shape.width)
        self.outward = nn.Linear(shape.width, shape.width)

    def forward(self, hidden: Any) -> Any:
        shape = self.shape
        by_head = self.inward(hidden).unflatten(2, (3, shape.heads, -1))
        query, key, value = by_head.permute(2, 0, 3, 1, 4)
        dropout = shape.dropout if self.training else 0
        mixed = functional.scaled_dot_product_attention(
            query, key, value, dropout_p=dropout, is_causal=not shape.is_masked
        )
        return self.outward(mixed.transpose(1, 2).flatten(2))
