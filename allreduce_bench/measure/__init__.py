"""Stepping, result checks and the statistics of one run."""
