"""Reading the collective calls of a real job from its trace, with a module for each format."""
