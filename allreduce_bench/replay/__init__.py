"""Reading a real job's trace, and running its collective calls again."""
