"""A DDP loop as PyTorch's tutorials have it. Takes a language model's name, the batch size and the
steps. Prints "0 samples-a-second" for one worker."""

import sys
import time

import torch
import torch.distributed as dist

from model_bench.catalog import LANGUAGE_MODELS
from model_bench.torch.transformer import LanguageModel

name, (batch_size, warm_up, steps) = sys.argv[1], map(int, sys.argv[2:])
dist.init_process_group("gloo")
shape = LANGUAGE_MODELS[name]
model = LanguageModel(shape)
inputs, labels = torch.randint(shape.vocabulary, (2, batch_size, shape.default_length))
model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
optimizer = torch.optim.SGD(model.parameters(), 0.01)


def train(count):
    for _ in range(count):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs).flatten(0, -2), labels.flatten()).backward()
        optimizer.step()


train(warm_up)
dist.barrier()
start = time.perf_counter()
train(steps)
if dist.get_rank() == 0:
    print(0, batch_size * steps / (time.perf_counter() - start))
dist.destroy_process_group()
