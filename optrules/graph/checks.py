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


def checked(
    value: Tensor, *conditions: Tensor, message: str, error: type[Exception] = ValueError
) -> Tensor:
    """Return `value`, which cannot be computed without raising unless all conditions hold."""
    # PyTensor pastes the message into C source, and a message can hold a parameter's name.
    harmless = re.sub(r"[^A-Za-z0-9_ .,:;'=#/()\[\]-]", "_", message)
    return Check(error, harmless)(value, *conditions)


def shape_message(label: str, shape: Shape, found: Shape | None = None) -> str:
    actual = "another shape" if found is None else f"shape {found}"
    return (
        f"{label} has {actual}, but these updates were built for shape {shape}. "
        "Give it that shape, or call the rule again to build new updates."
    )


def after_shape_check(value: Tensor, tensor: Tensor, shape: Shape, label: str) -> Tensor:
    """Return `value`, which cannot be computed without raising unless `tensor` has `shape`."""
    conditions = [
        pt.eq(tensor.shape[axis], length)
        for axis, length in enumerate(shape)
        if tensor.type.shape[axis] is None
    ]
    return checked(value, *conditions, message=shape_message(label, shape)) if conditions else value


def with_shape(tensor: Tensor, shape: Shape, label: str) -> Tensor:
    """Return `tensor` with a static shape, which is checked when the step runs."""
    return pt.specify_shape(after_shape_check(tensor, tensor, shape, label), shape)


@cache
def keep_checks_in_jax() -> None:
    """Teach JAX mode about `Check`. This imports JAX, so it waits until that mode is used."""
    import jax
    from pytensor.link.jax.dispatch import jax_funcify

    @jax_funcify.register(Check)
    def funcify(op: Check, **_: Any) -> Callable[..., Any]:
        def require(*conditions: Any) -> None:
            if not all(conditions):
                raise op.exc_type(op.msg)

        def check(value: Any, *conditions: Any) -> Any:
            try:
                require(*conditions)
            except jax.errors.TracerBoolConversionError:
                jax.debug.callback(require, *conditions)
            return value

        return check
