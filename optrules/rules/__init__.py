"""The rules beyond the five at the top of the package, one to a file."""
