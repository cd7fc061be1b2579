"""PyTorch models for `--model module:function`."""

import time
from functools import cache

import torch
from torch import nn

from allreduce_bench.world import detect_launcher


def _two_layers(*between):
    return nn.Sequential(nn.Linear(6, 5), *between, nn.Linear(5, 3))


def slow_on_rank_1():
    model, seconds = _two_layers(), 0.05 * detect_launcher().rank
    model.register_forward_hook(lambda *_: time.sleep(seconds))
    return model


class _Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head, self.spare = nn.Embedding(9, 4), nn.Linear(4 + 2, 1), nn.Linear(1, 1)

    def forward(self, tokens, features):
        return self.head(torch.cat([self.words(tokens).mean(1), features], 1))


def with_batch_and_loss(sequence_length=5):
    inputs = {"tokens": torch.ones(3, sequence_length).long(), "features": torch.ones(3, 2)}
    return _Pair(), (inputs, torch.full((3, 1), 7.0)), lambda found, right: 0 * found + right


def with_hooks():
    model = _two_layers()
    model.register_forward_pre_hook(lambda _, inputs: inputs[0] - 0.5)
    for weight in model.parameters():
        weight.register_hook(lambda gradient: 0 * gradient)
    return model


class _Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.EmbeddingBag(9, 4), nn.LazyLinear(3)

    def forward(self, first, input_ids):
        scores = self.head(torch.cat([first, self.words(input_ids)], 1))
        return scores, scores.square().mean()


def with_a_user_first():
    return _Recommender(), {"first": torch.ones(3, 1).long(), "input_ids": torch.ones(3, 7).long()}


def with_categories():
    return _Recommender(), ((torch.ones(3, 2), torch.ones(3, 7).long()), torch.rand(3, 3))


def with_a_series(sequence_length=5):
    return _two_layers(), (torch.ones(3, sequence_length, 6), torch.ones(3, sequence_length).long())


def per_pixel():
    layer = nn.Conv2d(3, 2, 1, bias=False)
    nn.init.zeros_(layer.weight)
    return layer


def attention_first():
    return nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)


def scripted():
    return torch.jit.script(_two_layers())


@cache
def the_same():
    return _two_layers()


def in_float64():
    return _two_layers().double()


def normalised():
    return _two_layers(nn.BatchNorm1d(5))


def with_uneven_batch():
    return _two_layers(), (torch.ones(3, 6), torch.ones(2).long())


def with_wrong_batch():
    return _two_layers(), (torch.ones(3, 7), torch.ones(3).long())


def frozen():
    return _two_layers().requires_grad_(False)


def no_model():
    return "weights"
