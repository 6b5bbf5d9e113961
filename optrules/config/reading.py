"""Builds rules from names, expressions and mappings."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeGuard

from optrules.calling.rules import MAX_DEPTH, Rule, wrapper_of
from optrules.config import foreign
from optrules.config.expression import Call, parse
from optrules.defining.definition import (
    PRESETS,
    RULES_AND_WRAPPERS,
    SCHEDULES,
    Definition,
    OptionValues,
)
from optrules.defining.kinds import Pairs
from optrules.defining.presets import as_rule
from optrules.defining.schedule import Schedule
from optrules.defining.spelling import SHORT_NAMES, canonical, suggestion

MAX_ITEMS = 10_000


def names() -> list[str]:
    """The sorted names of the base rules, your own included."""
    return sorted(x.name for x in RULES_AND_WRAPPERS.values() if x.role == "rule")


def get(name: str, **options: object) -> Rule[...]:
    """The rule with this name and these options. Case, "-" and "_" do not matter in the name."""
    if not isinstance(name, str):
        raise TypeError(f"name must be text such as 'adam', not {name!r}.")
    return _rule(Call(name, (), tuple(options.items())))


def from_config(config: object) -> Rule[...]:
    """Build a rule from a name, an expression such as "clip(adam(lr=1e-3))", or a mapping.

    A mapping has a "name" and options. A wrapper's also has the "rule" that it wraps, and any may
    have "wrappers" to put around it, the outermost first. Text is parsed, never evaluated.
    """
    return from_config_at(config, [])


def from_config_at(config: object, keys: list[str]) -> Rule[...]:
    """`keys` lead to `config`, and an error says where from there its fault is."""
    try:
        _refuse_oversized(config)
        return _rule(config)
    except (TypeError, ValueError) as error:  # In a config, a wrong type is a wrong value.
        path = ".".join([*keys, *getattr(error, "config_keys", [])])
        raise ValueError(f"At {path}: {error}" if path else str(error)) from None


@contextmanager
def _at(*keys: object) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        vars(error)["config_keys"] = [*map(str, keys), *getattr(error, "config_keys", [])]
        raise


def _rule(config: object, inner: Rule[...] | None = None) -> Rule[...]:
    """The rule that `config` describes or, given `inner`, that wrapper around it."""
    if inner is None and isinstance(config := as_rule(config), Rule):
        return config
    name, args, pairs = _call(config)
    definition = _lookup(name, PRESETS | RULES_AND_WRAPPERS, "rule or wrapper")
    given_rule = inner is not None or args or any(canonical(str(x)) == "rule" for x, _ in pairs)
    if definition.default_rule and not given_rule:
        outer = [x for x in pairs if canonical(str(x[0])) == "wrappers"]
        base = Call(definition.default_rule.__name__, (), tuple(x for x in pairs if x not in outer))
        return _rule(Call(name, (base,), tuple(outer)))
    options = _options(definition, pairs, ["wrappers", "rule"])
    wrappers = options.pop("wrappers", None) or []
    result: Rule[...]
    if definition.role != "wrapper":
        if inner is not None or "rule" in options:
            raise ValueError(f"{definition.name} is a rule, so it cannot wrap another.")
        if args and definition.role == "rule":
            raise ValueError(
                f"Give the options of {definition.name} by name, "
                f"as in {definition.name}(learning_rate=0.01)."
            )
        options = definition.bind(_positional(definition, args), options)
        is_preset = definition.role == "preset"
        result = definition.function(**options) if is_preset else Rule(definition, options)
    else:
        wrapped = [x for x in (inner, options.pop("rule", None)) if x is not None]
        if not wrapped and args:
            wrapped, args = [args[0]], args[1:]
        if len(wrapped) != 1:
            raise ValueError(
                f"{definition.name} is a wrapper and takes one rule, as in "
                f"{definition.name}(adam), but was given {len(wrapped)}."
            )
        with _at("rule"):
            inner = _rule(wrapped[0])
        result = wrapper_of(definition)(inner, *_positional(definition, args), **options)
    for i, each in reversed(list(enumerate(wrappers if _is_list(wrappers) else [wrappers]))):
        with _at("wrappers", i):
            result = _rule(each, result)
    return result


def _call(config: object) -> Call:
    if isinstance(config, str):
        config = parse(config)
    if isinstance(config, Call):
        return config
    if not isinstance(config, Mapping):
        raise TypeError(f"A config is a name, an expression or a mapping, not {config!r}.")
    if not any(canonical(str(key)) == "name" for key in config):
        config = foreign.translated(config)
    config = {key: value for key, value in config.items() if key not in foreign.SETTINGS}
    given = [value for key, value in config.items() if canonical(str(key)) == "name"]
    if len(given) != 1 or not isinstance(given[0], str):
        raise ValueError(f"A config mapping needs one 'name' with text, not {given}.")
    return Call(given[0], (), tuple(x for x in config.items() if canonical(str(x[0])) != "name"))


def _lookup(name: str, registry: Mapping[str, Definition], what: str) -> Definition:
    if canonical(name) not in registry:
        choices = [definition.name for definition in registry.values()]
        raise ValueError(f"There is no {what} named {name!r}. {suggestion(name, choices)}")
    return registry[canonical(name)]


def _options(
    definition: Definition, pairs: Iterable[tuple[object, object]], extra: Sequence[str] = ()
) -> OptionValues:
    """The options under their own names, with text converted. `extra` keys pass unread."""
    known = {short: name for short, name in SHORT_NAMES.items() if name in definition.kinds}
    known |= {canonical(name): name for name in (*definition.kinds, *extra)}
    takes_betas = {"beta1", "beta2"} <= known.keys()
    options: OptionValues = {}
    spelled: dict[str, object] = {}
    for key, given in pairs:
        word = canonical(str(key))
        entries = {str(key) if key in definition.kinds else known.get(word, str(key)): given}
        if word == "betas" and word not in known and takes_betas:
            with _at(key):
                entries = dict(zip(("beta1", "beta2"), foreign.pair(given, "betas"), strict=True))
        for name, value in entries.items():
            with _at(key):
                if name in definition.kinds:
                    value = definition.clean({name: _value(definition, name, value)})[name]
                elif name not in extra:
                    pair = ["betas"] if takes_betas else []
                    hint = suggestion(name, [*definition.kinds, *pair, *extra])
                    raise TypeError(f"{definition.name} has no option {name!r}. {hint}")
            if options.setdefault(name, value) is not value and options[name] != value:
                raise ValueError(
                    f"{definition.name}'s {name} is given twice: {options[name]!r} by "
                    f"{spelled[name]!r} and {value!r} by {key!r}. Keep one."
                )
            spelled[name] = key
    return options


def _positional(definition: Definition, args: Sequence[object]) -> list[object]:
    return [_value(definition, name, value) for name, value in definition.named(args)]


def _value(definition: Definition, name: str, value: object) -> object:
    kind = definition.kinds[name]
    if isinstance(value, str):
        value = kind.from_text(value)
    if getattr(kind, "kind", kind).holds_rules:
        return _groups(value) if isinstance(kind, Pairs) else value and _rule(value)
    if isinstance(kind, Pairs):
        return [tuple(x) if _is_list(x) else x for x in value] if _is_list(value) else value
    described = isinstance(value, Mapping) or (isinstance(value, str) and "(" in value)
    if isinstance(value, Call) or (described and kind.numeric):
        schedule, args, pairs = _call(value)
        formula = _lookup(schedule, SCHEDULES, "schedule")
        return Schedule(formula, formula.bind(_positional(formula, args), _options(formula, pairs)))
    if _is_list(value):
        return [_at(i)(_value)(definition, name, item) for i, item in enumerate(value)]
    return value


def _groups(value: object) -> object:
    pairs = list(value.items()) if isinstance(value, Mapping) else value
    if _is_list(pairs) and all(_is_list(pair) and len(pair) == 2 for pair in pairs):
        return [(selector, _at(selector)(_rule)(rule)) for selector, rule in pairs]
    return value


def _is_list(value: object) -> TypeGuard[Sequence[Any]]:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | Call)


def _refuse_oversized(config: object) -> None:
    """Counts a part each time it is reached, so that shared and cyclic parts cannot hide."""
    pending, count = [(config, 1)], 0
    while pending:
        value, depth = pending.pop()
        if isinstance(value, Mapping) or _is_list(value):
            count += len(value)
            if count > MAX_ITEMS or depth > 2 * MAX_DEPTH:
                raise ValueError(
                    f"A config can have {MAX_ITEMS} entries, nested {2 * MAX_DEPTH} deep."
                )
            items = value.values() if isinstance(value, Mapping) else value
            pending += [(item, depth + 1) for item in items]
