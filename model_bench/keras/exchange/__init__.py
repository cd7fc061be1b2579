"""Ways of summing gradients across ranks, over allreduce_bench's backends."""
