"""Deriving the collectives of a parallel layout from a model's config, and what they cost."""
