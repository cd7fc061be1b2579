"""Checked benchmarks of all-reduce and the other collectives."""
