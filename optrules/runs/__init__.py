"""A run's state after its updates are built: read, saved, restored and watched."""
