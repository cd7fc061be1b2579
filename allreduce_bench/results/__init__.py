"""Row types, result files, console output and importers."""
