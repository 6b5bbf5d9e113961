"""Pieces of ordinary PyTensor graph that rules build and that the plan recognizes."""

from typing import Any, TypeAlias

# PyTensor's own annotations describe neither its operators nor what `pytensor.tensor` returns.
Tensor: TypeAlias = Any
Shape: TypeAlias = tuple[int, ...]
