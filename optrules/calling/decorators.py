"""`rule` and `wrapper`, which make a function of tensors into what users call."""

from collections.abc import Callable
from functools import partial
from typing import Any, Concatenate, ParamSpec, Protocol, Unpack, overload

from optrules.calling.rules import Rule, Wrapper, wrapper_of
from optrules.defining.definition import Declarations, Definition

Options = ParamSpec("Options")


class _MakesWrapper(Protocol):
    def __call__(
        self, function: Callable[Concatenate[Any, Any, Any, Any, Any, Options], Any], /
    ) -> Wrapper[Options]: ...


@overload
def rule(function: Callable[Concatenate[Any, Any, Any, Any, Options], Any]) -> Rule[Options]: ...
@overload
def rule(**declared: Unpack[Declarations]) -> Callable[[Callable[..., Any]], Rule[...]]: ...


def rule(function: Any = None, **declared: Any) -> Any:
    """Make a rule of `function(p, g, state, t, *, options...)`, which returns one tensor's step.

    `p` is the parameter, `g` its gradient, `state` its slots and `t` the step, counted from 1.
    Write `@rule`, or `@rule(...)` with any `Declarations`.
    """
    if function is None:
        return partial(rule, **declared)
    definition = Definition(function, "rule", **declared)
    return Rule(definition, definition.defaults)


@overload
def wrapper(
    function: Callable[Concatenate[Any, Any, Any, Any, Any, Options], Any],
) -> Wrapper[Options]: ...
@overload
def wrapper(*, default_rule: Rule[...], **declared: Any) -> Callable[[Callable[..., Any]], Any]: ...
@overload
def wrapper(**declared: Unpack[Declarations]) -> _MakesWrapper: ...


def wrapper(function: Any = None, **declared: Any) -> Any:
    """Make a wrapper of `function(inner, params, grads, state, t, options...)`.

    It calls `inner(grads)` once for the wrapped rule's steps, and returns a step per parameter.
    If it takes `only` and `exclude`, it is given just the parameters that they select.
    Write `@wrapper`, or `@wrapper(...)` with any `Declarations`.
    """
    if function is None:
        return partial(wrapper, **declared)
    return wrapper_of(Definition(function, "wrapper", **declared))
