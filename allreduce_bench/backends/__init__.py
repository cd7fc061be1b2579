"""Adapters that run a case on a collective library, with one module or package for each."""
