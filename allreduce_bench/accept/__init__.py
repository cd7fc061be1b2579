"""The `accept` command: the checks of a cluster, and the folder of their results."""
