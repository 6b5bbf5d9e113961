"""Slots: what a rule reads and assigns, and how that is stored."""
