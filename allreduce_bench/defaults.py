"""Telling a default from the same value given by the user."""


class Default(str):
    """It prints and compares as any string does, and only `isinstance` sees the difference."""
