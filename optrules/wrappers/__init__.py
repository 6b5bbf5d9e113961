"""The wrappers beyond clipping and constraints."""
