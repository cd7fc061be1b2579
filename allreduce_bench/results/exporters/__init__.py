"""One module per format of findings, each with `render` and a `SIGNATURE` that marks our files."""
