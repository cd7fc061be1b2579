"""What is measured: collectives, dtypes, sizes and models' tensors. Nothing here imports MPI."""
