"""Pieces of ordinary PyTensor graph that rules build and that the plan recognizes."""

from typing import TypeAlias

from optrules.graph.tensor import Tensor as Tensor

Scalar: TypeAlias = Tensor | float
Shape: TypeAlias = tuple[int, ...]
