"""Answers drawn from saved results. Works offline."""
