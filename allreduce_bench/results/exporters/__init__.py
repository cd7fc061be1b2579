"""Findings for other programs: one module per format, each with `MARK` and `render`."""
