"""Registering a function as a rule, a wrapper or a schedule, and checking its options."""
