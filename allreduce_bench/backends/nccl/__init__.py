"""NCCL, or AMD's RCCL, called by address, with one GPU per rank."""
