"""Timing a case, checking its results, and turning the times into a row."""
