"""Conditions that are tested each time a compiled step runs."""

import re
from collections.abc import Callable
from functools import cache
from typing import Any

import pytensor.tensor as pt
from pytensor.raise_op import CheckAndRaise

from optrules.graph import Shape, Tensor


class Check(CheckAndRaise):
    """A `CheckAndRaise` that JAX mode keeps."""


class ShapeCheck(CheckAndRaise):
    """Names a tensor of the wrong shape. Compilers that trace shapes find that by themselves."""


def checked(value: Tensor, condition: Tensor, error: type[Exception], message: str) -> Tensor:
    """Return `value`, which cannot be computed without raising unless the condition holds."""
    return Check(error, _harmless(message))(value, condition)


def is_finite(x: Tensor) -> Tensor:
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


@cache
def keep_checks_in_jax() -> None:
    """Teach JAX mode about `Check`. This imports JAX, so it waits until that mode is used."""
    import jax
    from pytensor.link.jax.dispatch import jax_funcify

    @jax_funcify.register(Check)
    def funcify(op: Check, **_: Any) -> Callable[..., Any]:
        def require(condition: Any) -> None:
            if not condition:
                raise op.exc_type(op.msg)

        def check(value: Any, condition: Any) -> Any:
            jax.debug.callback(require, condition)
            return value

        return check
