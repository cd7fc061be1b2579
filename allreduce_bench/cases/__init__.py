"""What is measured: collectives, dtypes, sizes and model tensor lists. No MPI here."""
