"""`rule` and `wrapper`, which make a function of tensors into what users call."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Concatenate, ParamSpec, Protocol, Unpack, overload

from optrules.calling.rules import Rule, Wrapper, wrapper_of
from optrules.defining.definition import Declarations, Definition
from optrules.graph import Scalar, Tensor
from optrules.state.access import State
from optrules.tracing.inner import Inner

Options = ParamSpec("Options")
_RuleFunction = Callable[Concatenate[Tensor, Tensor, State, Tensor, Options], Scalar]
_WrapperFunction = Callable[
    Concatenate[Inner, list[Tensor], list[Tensor], State, Tensor, Options], Sequence[Scalar]
]


class _MakesWrapper(Protocol):
    def __call__(self, function: _WrapperFunction[Options], /) -> Wrapper[Options]: ...


@overload
def rule(function: _RuleFunction[Options]) -> Rule[Options]: ...
@overload
def rule(**declared: Unpack[Declarations]) -> Callable[[Callable[..., object]], Rule[...]]: ...


def rule(function: Callable[..., object] | None = None, **declared: Any) -> object:
    """Make a rule of `function(p, g, state, t, *, options...)`, which returns one tensor's step.

    `p` is the parameter, `g` its gradient, `state` its slots and `t` the step, counted from 1.
    Write `@rule`, or `@rule(...)` with any `Declarations`.
    """
    if function is None:
        return partial(rule, **declared)
    definition = Definition(function, "rule", **declared)
    return Rule(definition, definition.defaults)


@overload
def wrapper(function: _WrapperFunction[Options]) -> Wrapper[Options]: ...
@overload
def wrapper(
    *, default_rule: Rule[...], **declared: Any
) -> Callable[[_WrapperFunction[...]], Any]: ...
@overload
def wrapper(**declared: Unpack[Declarations]) -> _MakesWrapper: ...


def wrapper(function: Any = None, **declared: Any) -> object:
    """Make a wrapper of `function(inner, params, grads, state, t, options...)`.

    It calls `inner(grads)` once for the wrapped rule's steps, and returns a step per parameter.
    If it takes `only` and `exclude`, it is given just the parameters that they select.
    Write `@wrapper`, or `@wrapper(...)` with any `Declarations`.
    """
    if function is None:
        return partial(wrapper, **declared)
    return wrapper_of(Definition(function, "wrapper", **declared))
