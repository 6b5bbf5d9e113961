"""The objects that users call."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Generic, ParamSpec, Self, overload

from optrules.calling.arguments import read_arguments, require_both
from optrules.calling.updates import Updates, build_updates
from optrules.defining.definition import AnyRule, Configured, Definition, OptionValues
from optrules.defining.kinds import Flag, NumericValue
from optrules.defining.presets import as_rule
from optrules.defining.spelling import suggestion
from optrules.fusion.base import DataflowOp
from optrules.fusion.op import FusedStep
from optrules.interop import pytensor_ml
from optrules.interop.foreign_rules import WithOptions
from optrules.pickling import reduced
from optrules.stacks.parameters import labelled, refuse_shared_memory, shared_parameters
from optrules.stacks.stack import members, resolve, walk

Options = ParamSpec("Options")

MAX_DEPTH = 32

_Parameter = inspect.Parameter
_POSITIONAL, _KEYWORD = _Parameter.POSITIONAL_OR_KEYWORD, _Parameter.KEYWORD_ONLY


class _LikeFunction:
    """Makes `help` and `inspect` describe an object as the function it was made from."""

    def _describe(self, definition: Definition, parameters: list[_Parameter]) -> None:
        self.__name__ = self.__qualname__ = definition.name
        self.__module__, self.__doc__ = definition.function.__module__, definition.function.__doc__
        self.__signature__, self.__wrapped__ = inspect.Signature(parameters), definition.function

    def __get__(self, instance: object, owner: type | None = None) -> Self:
        return self  # `help` prints a signature only for things that have this method.


class Rule(Configured, _LikeFunction, Generic[Options]):
    """An update rule: bare, configured or wrapped.

    `rule(loss_or_grads, params, **options)` returns updates for `pytensor.function`.
    `rule(**options)` returns a rule with those options. Options go to the innermost rule.
    """

    def __init__(
        self, definition: Definition, options: Mapping[str, object], inner: AnyRule | None = None
    ) -> None:
        # A pickle may be from before its definition had some option.
        super().__init__(definition, {**definition.defaults, **options}, inner)
        below = members(self) if inner is None else [inner]
        self.depth: int = 1 + max((getattr(x, "depth", 1) for x in below), default=0)
        if self.depth > MAX_DEPTH:
            raise ValueError(f"A rule can be nested at most {MAX_DEPTH} deep.")
        self._describe(definition, _call_parameters(self.layers[-1]))

    @overload
    def __call__(
        self,
        loss_or_grads: object,
        params: object,
        /,
        *args: Options.args,
        **options: Options.kwargs,
    ) -> Updates: ...
    @overload
    def __call__(
        self,
        loss_or_grads: object,
        params: object,
        learning_rate: NumericValue = ...,
        **options: object,
    ) -> Updates: ...
    @overload
    def __call__(self, *args: Options.args, **options: Options.kwargs) -> Self: ...

    def __call__(  # type: ignore[misc]  # mypy cannot match any implementation to `Options`.
        self, loss_or_grads: object = None, params: object = None, *args: object, **options: object
    ) -> Any:
        return self.call_with(FusedStep, loss_or_grads, params, args, options)

    @property
    def formula(self) -> Callable[..., Any]:
        """The rule's own function, for building another on: `adam.formula(p, g, state, t)`.

        Options that it is not given have their defaults.
        """
        definition = self.definition
        if definition.role != "rule" or self.options != definition.defaults:
            raise AttributeError(f"Only a bare rule, such as adam, has a formula, not {self!r}.")
        return partial(definition.function, **definition.defaults)

    def call_with(
        self,
        op: type[DataflowOp],
        loss_or_grads: object,
        params: object,
        args: Sequence[object],
        options: dict[str, object],
    ) -> Any:
        """As a call of the rule, whose kernels are then run by Ops of the class `op`."""
        if args:
            if len(args) > 1 or "learning_rate" in options:
                raise TypeError(
                    f"{self!r} takes the learning rate as its third argument or by name, "
                    "and all other options by name."
                )
            options["learning_rate"] = args[0]
        if loss_or_grads is None and params is None:
            if early := options.keys() & {"fused", "loss"}:
                raise TypeError(
                    f"Give {min(early)}= in the call that gives {self!r} its parameters."
                )
            return self._configured(options)
        fused = Flag().clean(options.pop("fused", True), "fused")
        loss = options.pop("loss", None)
        rule = self._configured(options)
        require_both(self.__name__, loss_or_grads, params)
        parameters = shared_parameters(labelled(params))
        stack = resolve(rule, parameters)
        refuse_shared_memory(parameters, stack.trained)
        arguments = read_arguments(loss_or_grads, parameters, stack.trained, loss)
        # A foreign rule keeps state of its own for each tensor, which leaves nothing to pack.
        packed = fused and all(isinstance(layer, Rule) for layer in walk(rule))
        updates = build_updates(rule, stack, arguments, op if packed else None)
        if pytensor_ml.is_chained(loss_or_grads):
            return pytensor_ml.continued(loss_or_grads, updates, [p.variable for p in parameters])
        return updates

    def _configured(self, options: OptionValues) -> "Rule[...]":
        definition, inner = self.definition, self.inner
        if not options:
            return self
        if members(self):
            return self._configured_groups(options)
        if inner is None:
            return Rule(definition, self.options | definition.clean(options))
        if isinstance(base := self.layers[-1], Rule) and not members(base):
            wrappers_own = definition.kinds.keys() - base.definition.kinds.keys()
            if misplaced := options.keys() & wrappers_own:
                name = min(misplaced)
                raise TypeError(
                    f"Options in a call go to {base.__name__}, which has no {name}. "
                    f"Write {definition.name}(rule, {name}=...)."
                )
        if isinstance(inner, Rule):
            return Rule(definition, self.options, Rule._configured(inner, options))
        return Rule(definition, self.options, WithOptions(inner, options))

    def _configured_groups(self, options: OptionValues) -> "Rule[...]":
        """Each group gets those of the options that its innermost rule has."""

        def known(rule: object) -> set[str]:
            bases = [
                x for x in walk(rule) if not isinstance(x, Rule) or x.definition.role == "rule"
            ]
            return {name for x in bases for name in (x.options if isinstance(x, Rule) else options)}

        def configured(rule: AnyRule | None) -> AnyRule | None:
            if not isinstance(rule, Rule):
                return None if rule is None else WithOptions(rule, options)
            return rule(**{x: options[x] for x in options if x in known(rule)})

        if unknown := options.keys() - known(self):
            name = min(unknown)
            raise TypeError(
                f"No rule in the partition has an option {name!r}. {suggestion(name, known(self))}"
            )
        groups = tuple((selector, configured(x)) for selector, x in self.options["groups"])
        default = configured(self.options["default"])
        return Rule(self.definition, {"groups": groups, "default": default})


class Wrapper(_LikeFunction, Generic[Options]):
    """Takes a rule and options, and returns a rule."""

    def __init__(self, definition: Definition) -> None:
        self.definition = definition
        self._describe(definition, [_Parameter("rule", _POSITIONAL), *definition.parameters])

    def __call__(self, rule: AnyRule, *args: Options.args, **options: Options.kwargs) -> Rule[...]:
        name, rule = self.__name__, as_rule(rule)
        if isinstance(rule, Wrapper):
            raise TypeError(f"{rule!r} is a wrapper, not a rule. Write {name}({rule!r}(adam)).")
        if not is_rule(rule):
            raise TypeError(
                f"{name} wraps a rule, as in {name}(adam)(loss, params), but was given {rule!r}."
            )
        return Rule(self.definition, self.definition.bind(args, options), rule)

    def __repr__(self) -> str:
        return self.__name__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Wrapper) and self.definition is other.definition

    def __hash__(self) -> int:
        return hash(self.definition)

    def __reduce__(self) -> tuple[object, ...]:
        return reduced("wrapper_of", self.definition)


class WrapperOrRule(Wrapper[...]):
    """A wrapper that is also called as a rule is, and then wraps its `default_rule`."""

    @property
    def builds_rule(self) -> Self:
        return self

    def __call__(self, *args: Any, **options: Any) -> Any:
        # A symbolic loss is not callable.
        if "rule" in options or (args and callable(args[0])):
            return super().__call__(*args, **options)
        return super().__call__(self.definition.default_rule)(*args, **options)


def wrapper_of(definition: Definition) -> Wrapper[...]:
    """There is one for each definition, so a pickle brings back what was set on it."""
    if definition.decorated is None:
        definition.decorated = (WrapperOrRule if definition.default_rule else Wrapper)(definition)
    return definition.decorated


def is_rule(value: object) -> bool:
    """Whether `value` is an optrules rule, or could be another library's."""
    return isinstance(value, Rule) or (
        callable(value) and not isinstance(value, Configured | Wrapper)
    )


def _call_parameters(base: object) -> list[_Parameter]:
    first = [_Parameter(name, _POSITIONAL, default=None) for name in ("loss_or_grads", "params")]
    last = [_Parameter("loss", _KEYWORD, default=None), _Parameter("fused", _KEYWORD, default=True)]
    if not isinstance(base, Rule) or members(base):
        return [*first, *last, _Parameter("options", _Parameter.VAR_KEYWORD)]
    options = [
        _Parameter(
            name,
            _POSITIONAL if name == "learning_rate" and name in base.options else _KEYWORD,
            default=base.options.get(name, _Parameter.empty),
        )
        for name in base.definition.kinds
    ]
    return [*first, *sorted(options, key=lambda option: option.kind), *last]
