"""What is measured: collectives, types, sizes and model tensor lists. No MPI here."""
