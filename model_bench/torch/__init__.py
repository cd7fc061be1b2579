"""Training with PyTorch. Only `loading` may be imported before torch is known to load."""
