"""Training with PyTorch. Every module but `loading` imports torch."""
