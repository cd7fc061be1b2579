"""Our own all-reduce: shared memory inside a host, MPI point-to-point between hosts."""
