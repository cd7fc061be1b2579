"""This machine: its facts, its limits, and the variables that matter."""
