"""Measuring the links between hosts."""
