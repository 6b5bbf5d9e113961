"""Functions that build a rule from others, and can stand wherever a bare rule can."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from optrules.defining.definition import AnyRule, Definition

Builder = TypeVar("Builder", bound=AnyRule)


def stands_for_a_rule(function: Builder) -> Builder:
    """Mark a function that returns a rule when it is called with nothing."""
    vars(function)["builds_rule"] = function  # Not True, which `functools.wraps` would pass on.
    return function


def as_rule(value: Any) -> Any:
    marked = callable(value) and getattr(value, "builds_rule", None) is value
    return value() if marked else value


def preset(build: Callable[..., AnyRule]) -> Callable[..., Any]:
    """Register `build(options...)` for configs. The result also takes a loss and parameters."""
    definition = Definition(build, "preset")

    @functools.wraps(build)
    def call(*args: object, **options: object) -> Any:
        if len(args) < 2 and "params" not in options:
            return build(**definition.bind(args, options))
        own = {name: options.pop(name) for name in definition.kinds.keys() & options.keys()}
        return call(**own)(*args, **options)

    call.__qualname__ = definition.name
    vars(call).update(__signature__=inspect.Signature(definition.parameters), definition=definition)
    return stands_for_a_rule(call)
