"""Conditions that are tested each time a compiled step runs."""

import re
from collections.abc import Callable
from types import ModuleType

import pytensor.tensor as pt
from pytensor.raise_op import CheckAndRaise

from optrules.graph import Shape, Tensor
from optrules.graph.portable import JaxArray
from optrules.pickling import Stored


class Check(Stored, CheckAndRaise):
    """A `CheckAndRaise` that JAX mode keeps."""

    def in_jax(self, jax: ModuleType, value: JaxArray, condition: JaxArray) -> JaxArray:
        def require(condition: JaxArray) -> None:
            if not condition:
                raise self.exc_type(self.msg)

        jax.debug.callback(require, condition)
        return value


class ShapeCheck(Stored, CheckAndRaise):
    """Names a tensor of the wrong shape. Compilers that trace shapes find that by themselves."""


def checked(value: Tensor, condition: Tensor, error: type[Exception], message: str) -> Tensor:
    """Return `value`, which cannot be computed without raising unless the condition holds."""
    return Check(error, _harmless(message))(value, condition)


def require(condition: Tensor, error: type[Exception], message: str) -> Tensor:
    """A true scalar, which raises `error(message)` at a step where the scalar `condition` is false.

    The step then changes nothing. It is checked only if the step uses the result.
    """
    return checked(condition, condition, error, message)


def is_finite(x: Tensor) -> Tensor:
    """Whether each entry is neither NaN nor infinite."""
    return ~(pt.isnan(x) | pt.isinf(x))  # These two survive every back end's fast-math.


def shape_message(label: str, shape: Shape, found: Shape | None = None) -> str:
    actual = "another shape" if found is None else f"shape {found}"
    return (
        f"{label} has {actual}, but these updates were built for shape {shape}. "
        "Give it that shape, or call the rule again to build new updates."
    )


def shape_checks(expected: list[tuple[Tensor, Shape, str]]) -> Callable[[Tensor, Shape], Tensor]:
    """Check each tensor against its shape, naming it by its label.

    Returns a function that gives a tensor a static shape, in a new variable that waits for all the
    checks. A plain graph then fails before it overwrites anything.
    """
    passed = pt.constant(True)
    for tensor, shape, label in expected:
        unknown = [axis for axis, length in enumerate(tensor.type.shape) if length is None]
        if conditions := [pt.eq(tensor.shape[axis], shape[axis]) for axis in unknown]:
            check = ShapeCheck(ValueError, _harmless(shape_message(label, shape)))
            passed = check(passed, *conditions)
    after_checks = ShapeCheck(ValueError)
    return lambda x, shape: pt.specify_shape(after_checks(x, passed), shape)


def _harmless(message: str) -> str:
    # PyTensor pastes the message into C source, and a message can hold a parameter's name.
    return re.sub(r"[^A-Za-z0-9_ .,:;'=#/()\[\]-]", "_", message)
