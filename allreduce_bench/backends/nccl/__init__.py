"""NCCL through CuPy, one GPU per rank."""
