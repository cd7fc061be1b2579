"""Judging the links between hosts: which are slow, and why."""
