"""The command line: the parsers, their help, and the entry point."""
