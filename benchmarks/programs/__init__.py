"""What the benchmarks start under a launcher."""
