"""Collectives over point-to-point messages, which MPI or Gloo carries."""
