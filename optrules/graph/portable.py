"""The base of Ops that JAX mode can run, without this package importing JAX."""

from collections.abc import Callable
from typing import Any

from pytensor.graph.op import Op

from optrules.pickling import Stored


class PortableOp(Stored, Op):
    in_jax: Callable[..., Any]  # Takes the `jax` module and the inputs, and returns the outputs.
