"""A cluster's acceptance: each check, and what follows from them all."""
