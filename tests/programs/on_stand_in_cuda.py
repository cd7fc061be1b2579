"""Runs a module with the stand-in for PyTorch's CUDA."""

import runpy
import sys

import torch_on_a_gpu  # noqa: F401

sys.argv.pop(0)
runpy.run_module(sys.argv[0], run_name="__main__")
