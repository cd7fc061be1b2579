"""Turning other tools' output into our rows: one module per tool."""
