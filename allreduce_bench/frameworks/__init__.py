"""Loading MPI, PyTorch, transformers, TensorFlow and Horovod, and building Horovod."""
