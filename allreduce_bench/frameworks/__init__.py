"""Loading MPI, TensorFlow and Horovod, and building Horovod."""
