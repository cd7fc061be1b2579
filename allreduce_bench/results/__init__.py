"""Rows and findings, the files that hold them, and their console output."""
