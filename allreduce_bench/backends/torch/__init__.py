"""torch.distributed, through the calls that a PyTorch program makes."""
