"""The torch.distributed backends. They import torch, so `load_torch` must be called first."""
