"""Stepping only some rows of a table."""
