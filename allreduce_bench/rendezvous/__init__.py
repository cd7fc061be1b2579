"""How the ranks of a job find each other, for both the benchmark and the library."""
