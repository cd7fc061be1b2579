"""Data-parallel training benchmarks."""
