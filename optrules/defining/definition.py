"""A function registered as a rule, a wrapper or a schedule, and the options it declares."""

import inspect
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType, NoneType, UnionType
from typing import Annotated, Any, Final, Literal, Self, TypedDict, Union, get_args, get_origin

from optrules.defining import kinds
from optrules.defining.spelling import canonical, suggestion
from optrules.graph import Scalar, Tensor
from optrules.pickling import reduced

Role = Literal["rule", "wrapper", "partition", "preset", "schedule", "foreign"]
# A rule of optrules or of another library. What the latter returns is checked where it is called.
AnyRule = Callable[..., object]
# Checked options by name, as a definition's function takes them. Each has the type of its kind.
OptionValues = dict[str, Any]

_LEADING_ARGUMENTS = {
    "rule": ("p", "g", "state", "t"),
    "wrapper": ("inner", "params", "grads", "state", "t"),
    "partition": (),
    "preset": (),
    "foreign": (),
    "schedule": ("k", "xp"),
}
# Calls and configs use these keys for themselves.
_RESERVED = ("loss_or_grads", "params", "fused", "name", "rule", "wrappers")
# What an option with no annotation is taken to be.
_CONVENTIONS = {
    **dict.fromkeys(["learning_rate", "epsilon"], kinds.NonNegative),
    **dict.fromkeys(["beta1", "beta2", "rho"], kinds.Fraction),
}
_PATH_TO_FUNCTION = ".__wrapped__"
SELECTORS = ("only", "exclude")

# By canonical name. Rules and wrappers appear in the same places in a config, so they share names.
RULES_AND_WRAPPERS: dict[str, "Definition"] = {}
PRESETS: dict[str, "Definition"] = {}
SCHEDULES: dict[str, "Definition"] = {}
_by_function: dict[Callable[..., object], "Definition"] = {}


class Declarations(TypedDict, total=False):
    """What `rule` and `wrapper` can be told about a function, as in `@wrapper(projects=True)`.

    Attributes:
        joint: The rule takes lists of all parameters and gradients, and returns a list of steps.
            Its `state` is like a wrapper's.
        extends: Another rule, whose options this one also takes. The function gets those that it
            does not name in `**options`. One that it names keeps its annotation and default,
            unless it gives its own.
        default_rule: The wrapper can also be called as a rule is, and then wraps this one.
        ignores_zeros: A gradient's rows of zeros change nothing for the wrapper, so `sparse_rows`
            may spare it those rows. That saves time, and the numbers are the same.
        alike: The wrapper or joint rule does the same for all tensors of one shape and dtype,
            however many there are, and combines them only by `norm` or by reducing a `pt.stack`
            of one scalar from each. Only two of each kind are then traced, which is much faster
            for a large model.
        any_shape: It never looks at a tensor's lengths, so two traced tensors can also stand for
            those of other shapes. That is faster for a model with many shapes.
        by_parameter: Options of a joint rule that may differ between parameters, as under
            `scale_rate` or in torch's groups. One that does differ arrives as a list.
        runs_first: Above 0 if the wrapper makes the gradient anew. It then runs outside all others,
            wherever it stands, and the highest is outermost.
        freezes: The parameters that the wrapper selects are taken out of the whole stack.
        guards: The name of a whole-model slot that is above 0 after a call with a bad batch.
        searches: It judges steps by the loss of one call, as the user gave it.
        changes_loss: Its gradients are those of another loss, so a search is refused.
        projects: Its steps end in a set that they must not leave, so a search is refused.
        bounds: The least and the greatest value that a wrapper that `projects` leaves an entry,
            each as a number or an option's name. A search inside it is then told of them.
        eager: `minimize` may run it on NumPy arrays. That needs the form that `solver` takes,
            which declares this for you. Any other rule is compiled.
        one_process: Its state holds what one process has seen of the data, so MPI is refused.
    """

    joint: bool
    extends: "Configured"
    default_rule: "Configured"
    ignores_zeros: bool
    alike: bool
    any_shape: bool
    by_parameter: tuple[str, ...]
    runs_first: int
    freezes: bool
    guards: str
    searches: bool
    changes_loss: bool
    projects: bool
    bounds: tuple[float | str, float | str]
    eager: bool
    one_process: bool


_ONLY_FOR = dict.fromkeys(["joint", "extends", "eager"], "rule") | dict.fromkeys(
    ["default_rule", "ignores_zeros", "runs_first", "freezes", "guards", "bounds"], "wrapper"
)


class Supplied:
    """The base of annotations that ask the engine for a value, and so declare no option."""


class Definition:
    # See `Declarations`.
    joint = ignores_zeros = freezes = searches = changes_loss = projects = one_process = False
    alike = any_shape = eager = False
    by_parameter: tuple[str, ...] = ()
    bounds: tuple[float | str, ...] = ()
    runs_first = 0
    extends: "Configured | None" = None
    default_rule: Any = None
    guards: str | None = None

    decorated: Any = None  # What the decorator returned.

    def __init__(self, function: Callable[..., Any], role: Role, **declared: object) -> None:
        self.function, self.role, self.name = function, role, function.__name__
        self._declare(declared)
        leading = _LEADING_ARGUMENTS[role]
        parameters = list(inspect.signature(function, eval_str=True).parameters.values())
        if len([x for x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD]) < len(leading):
            raise TypeError(f"The {role} {self.name} must start with ({', '.join(leading)}).")
        options = {x.name: x for x in parameters[len(leading) :]}
        if self.extends is not None:
            options = _extended(self.extends, options)
        self.declared_options = dict(options)
        self.needs_loss = options.pop("loss", None) is not None
        self.objectives = [name for name, x in options.items() if _is_supplied(x.annotation)]
        self.needs_objective = bool(self.objectives)
        options = {name: x for name, x in options.items() if name not in self.objectives}
        for name, option in options.items():
            if name in _RESERVED or option.kind in (option.VAR_POSITIONAL, option.VAR_KEYWORD):
                raise TypeError(f"The {role} {self.name} cannot declare {option}. Rename it.")
        self.kinds = {name: _kind(option) for name, option in options.items()}
        self.parameters = [x.replace(annotation=x.empty) for x in options.values()]
        self.defaults = self.clean(
            {n: x.default for n, x in options.items() if x.default is not x.empty}
        )
        _by_function[function] = self
        if role != "foreign" and not self.name.startswith("_"):
            self._register()
        if function.__globals__.get(self.name) is not function:
            # The decorator's result takes the function's name, so tell pickle the way through it.
            function.__qualname__ = (
                function.__qualname__.removesuffix(_PATH_TO_FUNCTION) + _PATH_TO_FUNCTION
            )

    @property
    def registry(self) -> dict[str, "Definition"]:
        return {"schedule": SCHEDULES, "preset": PRESETS}.get(self.role, RULES_AND_WRAPPERS)

    def tables(self, options: Mapping[str, Any]) -> dict[Tensor, tuple[Tensor, ...]]:
        """The variables of which it steps only some rows, with their indices."""
        chosen = [options[x] for x, kind in self.kinds.items() if isinstance(kind, kinds.Tables)]
        return {table: indices for pairs in chosen for table, indices in pairs}

    def limits(self, options: Mapping[str, Scalar]) -> list[Scalar]:
        """The values of its `bounds`."""
        return [options[x] if isinstance(x, str) else x for x in self.bounds]

    def clean(self, options: Mapping[str, object]) -> OptionValues:
        for name in options:
            if name not in self.kinds:
                raise TypeError(
                    f"{self.name} has no option {name!r}. {suggestion(name, self.kinds)}"
                )
        return {
            name: self.kinds[name].clean(x, f"{self.name}'s {name}") for name, x in options.items()
        }

    def named(self, args: Sequence[object]) -> list[tuple[str, object]]:
        """Positional options, with their names."""
        names = [x.name for x in self.parameters if x.kind is not x.KEYWORD_ONLY]
        if len(args) > len(names):
            raise TypeError(
                f"{self.name} cannot take {args[len(names)]!r} by position. "
                f"Give it by name: {', '.join(f'{name}=' for name in self.kinds)}."
            )
        return list(zip(names, args, strict=False))

    def bind(self, args: Sequence[object], keywords: Mapping[str, object]) -> OptionValues:
        """All the options, checked, from the arguments of a call."""
        positional = dict(self.named(args))
        if twice := positional.keys() & keywords.keys():
            raise TypeError(f"{self.name}'s {min(twice)} is given twice, by position and by name.")
        return self.complete(self.defaults | self.clean({**positional, **keywords}))

    def complete(self, options: Mapping[str, object]) -> OptionValues:
        if missing := [name for name in self.kinds if name not in options]:
            raise TypeError(f"{self.name} needs a value for {' and '.join(missing)}.")
        return dict(options)

    def _declare(self, declared: dict[str, object]) -> None:
        known = [
            x for x in Declarations.__annotations__ if _ONLY_FOR.get(x, self.role) == self.role
        ]
        for name in declared:
            if name not in known:
                raise TypeError(f"A {self.role} cannot declare {name}. {suggestion(name, known)}")
        self._declared = declared
        vars(self).update(declared)
        if self.extends is not None:
            base = getattr(self.extends, "definition", None)
            if base is None or base.role != "rule" or self.extends.options != base.defaults:
                raise TypeError(f"extends needs a bare rule, such as adam, not {self.extends!r}.")

    def _register(self) -> None:
        module = self.function.__module__
        earlier = self.registry.get(canonical(self.name))
        if earlier is not None and earlier.function.__module__ != module:
            warnings.warn(
                f"The name {self.name!r} now means the {self.role} in {module}, "
                f"not the {earlier.role} in {earlier.function.__module__}.",
                stacklevel=4,
            )
        self.registry[canonical(self.name)] = self

    def __reduce__(self) -> tuple[object, ...]:
        if self.function.__module__.startswith("optrules."):
            return reduced("built_in", self.role, self.name)
        return reduced("definition_of", self.function, self.role, self._declared)

    def __deepcopy__(self, memo: object) -> Self:
        return self


class Configured:
    """A definition with values for its options, around any `inner` rule. It cannot be changed.

    `layers` has this one and all those inside it, but not the groups of a partition.
    """

    def __init__(
        self, definition: Definition, options: Mapping[str, Any], inner: Any = None
    ) -> None:
        self.definition: Final = definition
        self.options: Final = MappingProxyType(dict(options))
        self.inner: Final = inner
        inside = inner.layers if isinstance(inner, Configured) else (inner,)
        self.layers: Final[tuple[Any, ...]] = (self,) if inner is None else (self, *inside)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Configured) and self.__reduce__() == other.__reduce__()

    def __hash__(self) -> int:
        return hash(self.definition)

    def __reduce__(self) -> tuple[object, ...]:
        return reduced(type(self).__name__, self.definition, dict(self.options), self.inner)

    def __repr__(self) -> str:
        defaults = self.definition.defaults
        arguments = [] if self.inner is None else [_expression(self.inner)]
        arguments += [
            f"{name}={_expression(self.options[name], self.definition.kinds[name])}"
            for name in self.definition.kinds
            if name in self.options and (name, self.options[name]) not in defaults.items()
        ]
        bare = not arguments and self.definition.role == "rule"
        return self.definition.name + ("" if bare else f"({', '.join(arguments)})")


def _expression(value: object, kind: kinds.Kind | None = None) -> str:
    if isinstance(kind, kinds.Pairs) and isinstance(value, tuple):
        return "{" + ", ".join(f"{key!r}: {_expression(item)}" for key, item in value) + "}"
    if isinstance(value, float) and math.isinf(value):
        return "1e999" if value > 0 else "-1e999"  # Python has no literal named `inf`.
    return value.__name__ if inspect.isfunction(value) else repr(value)


def built_in(role: Role, name: str) -> Definition:
    """One of optrules' own, even if a user's has since taken its name."""
    ours = (x for x in _by_function.values() if x.function.__module__.startswith("optrules."))
    return next(x for x in ours if (x.role, x.name) == (role, name))


def definition_of(
    function: Callable[..., object], role: Role, declared: Mapping[str, object] | None = None
) -> Definition:
    # cloudpickle can deliver a function that this process has not seen.
    return _by_function.get(function) or Definition(function, role, **dict(declared or {}))


def _extended(base: Configured, own: dict[str, inspect.Parameter]) -> dict[str, inspect.Parameter]:
    """The base rule's options, changed and followed by a function's own."""
    if not any(x.kind is x.VAR_KEYWORD for x in own.values()):
        raise TypeError(f"A rule that extends {base!r} must take its options, as **options.")
    options = dict(base.definition.declared_options)
    for name, x in own.items():
        if name in options:
            inherited = options[name]
            options[name] = x.replace(
                default=inherited.default if x.default is x.empty else x.default,
                annotation=inherited.annotation if x.annotation in (x.empty, Any) else x.annotation,
            )
        elif x.kind is not x.VAR_KEYWORD:
            options[name] = x
    return {name: x.replace(kind=x.KEYWORD_ONLY) for name, x in options.items()}


def _is_supplied(annotation: object) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, Supplied)


def _kind(option: inspect.Parameter) -> kinds.Kind:
    hint, default = option.annotation, option.default
    if option.name in SELECTORS:
        hint = kinds.Selector
    elif hint is option.empty:
        by_default = kinds.NumberOrInt if type(default) is int else type(default)
        hint = _CONVENTIONS.get(option.name, float if isinstance(default, float) else by_default)
    kind = _kind_of(hint)
    return kinds.OrNone(kind) if default is None else kind


def _kind_of(hint: object) -> kinds.Kind:
    origin, parts = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return parts[1] if isinstance(parts[1], kinds.Kind) else _kind_of(parts[0])
    if origin is Literal:
        return kinds.Choice(parts)
    if origin in (Union, UnionType) and len(parts) == 2 and NoneType in parts:
        return kinds.OrNone(_kind_of(parts[parts[0] is NoneType]))
    simple: dict[object, type[kinds.Kind]] = {
        bool: kinds.Flag,
        int: kinds.Integer,
        float: kinds.Numeric,
    }
    return simple.get(hint, kinds.Kind)()


def rule() -> None:
    """Stands for any rule from another library, of which nothing is known."""


FOREIGN = Definition(rule, "foreign")
