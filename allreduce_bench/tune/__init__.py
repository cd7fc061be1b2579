"""The `tune` command: searching for faster settings of a library, and proving their gain."""
