"""Running a stack's functions on symbolic tensors."""
