"""Telling a default from the same value given by the user."""


class Default(str):
    """An option's default value. Only `isinstance` tells it from a string that the user gave."""
