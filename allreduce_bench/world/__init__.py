"""The ranks of a running job, and the launchers that start them."""
