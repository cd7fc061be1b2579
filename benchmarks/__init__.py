"""This tool beside its peers. Run with `make peers`."""
