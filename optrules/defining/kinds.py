"""The kinds of option: what each accepts from Python and from text."""

import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, SupportsFloat, TypeAlias

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable

from optrules.defining.spelling import canonical, suggestion
from optrules.graph import Tensor
from optrules.pickling import Stored

# What a user may give for a numeric option: a number, a symbolic scalar or a schedule.
NumericValue: TypeAlias = SupportsFloat | Tensor | Variable | Callable[..., object]
# A selector once it is checked: a glob, a variable, an array, a predicate, or several of those.
CleanSelector: TypeAlias = (
    "str | Variable | ThisArray | Callable[[Tensor], object] | tuple[CleanSelector, ...]"
)


class Kind:
    """Accepts anything. `where` names the option in errors."""

    holds_rules = False
    is_rate = False  # Whether it is scaled whenever the learning rate is.
    per_rank = False  # Whether MPI ranks may give it different values.

    @property
    def numeric(self) -> bool:
        """Whether a schedule or a symbolic scalar can stand for the value."""
        return isinstance(self, Numeric)

    def clean(self, value: object, where: str) -> Any:
        """Check `value`, and return it in the form that a rule stores and compares."""
        return (
            tuple(self.clean(x, where) for x in value) if isinstance(value, list | tuple) else value
        )

    def variables(self, value: Any) -> list[CleanSelector]:
        """The parameters, or globs for them, that a clean `value` names."""
        return []

    def from_text(self, text: str) -> object:
        """What `text` stands for in a config. Text that does not fit is left for `clean`."""
        return text


@dataclass(frozen=True)
class Numeric(Kind):
    """A number, a symbolic scalar, or a callable of the step."""

    wanted: str = "a number"
    allows: Callable[[float], bool] = lambda x: not math.isnan(x)
    keeps_int: bool = False
    is_rate: bool = False

    def clean(self, value: object, where: str) -> Any:
        if isinstance(value, Variable):
            return self._clean_symbolic(value, where)
        if callable(value):
            for k in getattr(value, "landmarks", (0,)):
                if (number := value_at(value, k)) is not None:
                    self.clean(number, f"every value of the schedule for {where}")
            return value
        if isinstance(value, np.ndarray) and value.ndim == 0:
            value = value[()]
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise TypeError(
                f"{where} must be {self.wanted}, a symbolic scalar or a schedule, not {value!r}."
            )
        try:
            number = float(value)
        except OverflowError:
            number = math.nan
        if not self.allows(number):
            raise ValueError(f"{where} must be {self.wanted}, not {value}.")
        return (
            int(number)
            if self.keeps_int and number.is_integer() and abs(number) < 2**63
            else number
        )

    def _clean_symbolic(self, value: Tensor, where: str) -> Tensor:
        if getattr(value, "ndim", None) != 0 or np.dtype(value.dtype).kind not in "iuf":
            raise TypeError(f"{where} must be a real scalar, but {value} has type {value.type}.")
        if isinstance(value, SharedVariable | Constant):
            now = value.data if isinstance(value, Constant) else value.get_value(borrow=True)
            self.clean(np.asarray(now), where)
        return value

    def from_text(self, text: str) -> object:
        try:
            return float(text)
        except ValueError:
            return text


class NumericOrArray(Numeric):
    """An array is held as nested tuples, so that rules compare, print and go into configs."""

    def clean(self, value: object, where: str) -> Any:
        if isinstance(value, Variable) or not (isinstance(value, list | tuple) or np.ndim(value)):  # type: ignore[arg-type]
            return super().clean(value, where)
        try:
            array = np.asarray(value, "float64")
        except (TypeError, ValueError):
            raise TypeError(
                f"{where} must be a number or an array of them, not {value!r}."
            ) from None
        if np.isnan(array).any():
            raise ValueError(f"{where} has NaN or None. Use infinity for no limit.")
        return Kind().clean(array.tolist(), where)


def value_at(schedule: Callable[[int], SupportsFloat], k: int) -> float | None:
    """The schedule's number for a plain int, if it has one. It need only work on symbolic input."""
    try:
        return float(schedule(k))
    except Exception:
        return None


@dataclass(frozen=True)
class Integer(Kind):
    """A plain int, which may decide the form of the graph."""

    least: int | None = None

    def clean(self, value: object, where: str) -> int:
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise TypeError(f"{where} must be an integer, not {value!r}.")
        if self.least is not None and int(value) < self.least:
            raise ValueError(f"{where} must be {self.least} or more, not {value}.")
        return int(value)

    def from_text(self, text: str) -> object:
        try:
            return int(text)
        except ValueError:
            return text


class AxisList(Integer):
    def clean(self, value: object, where: str) -> Any:
        if not isinstance(value, list | tuple):
            return super().clean(value, where)
        if not value:
            raise ValueError(f"{where} must name at least one axis.")
        return tuple(Integer.clean(self, axis, f"each of {where}") for axis in value)


class Flag(Kind):
    def clean(self, value: object, where: str) -> bool:
        if not isinstance(value, bool | np.bool_):
            raise TypeError(f"{where} must be True or False, not {value!r}.")
        return bool(value)

    def from_text(self, text: str) -> object:
        return {"true": True, "false": False}.get(canonical(text), text)


@dataclass(frozen=True)
class Choice(Kind):
    choices: tuple[object, ...]

    def clean(self, value: object, where: str) -> Any:
        if not any(isinstance(value, type(x)) and value == x for x in self.choices):
            raise ValueError(
                f"{where} cannot be {value!r}. {suggestion(value, map(str, self.choices))}"
            )
        return value

    def from_text(self, text: str) -> object:
        spellings = {canonical(str(x)): x for x in self.choices}
        return spellings.get({"null": "none"}.get(canonical(text), canonical(text)), text)


@dataclass(frozen=True)
class OrNone(Kind):
    kind: Kind

    @property
    def numeric(self) -> bool:
        return self.kind.numeric

    @property
    def is_rate(self) -> bool:  # type: ignore[override]
        return self.kind.is_rate

    @property
    def per_rank(self) -> bool:  # type: ignore[override]
        return self.kind.per_rank

    def clean(self, value: object, where: str) -> Any:
        return None if value is None else self.kind.clean(value, where)

    def variables(self, value: object) -> list[CleanSelector]:
        return [] if value is None else self.kind.variables(value)

    def from_text(self, text: str) -> object:
        return None if canonical(text) in ("none", "null") else self.kind.from_text(text)


class ThisArray(Stored):
    """Selects one array. Unlike the array, it compares by identity and prints briefly."""

    def __init__(self, array: Any) -> None:
        self.array = array

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ThisArray) and self.array is other.array

    def __hash__(self) -> int:
        return id(self.array)

    def __repr__(self) -> str:
        return f"<array of shape {tuple(self.array.shape)}>"


class Selection(Kind):
    """A glob on names, a variable, an array or a predicate, or a list of those."""

    def clean(self, value: object, where: str) -> CleanSelector:
        if isinstance(value, str | Variable | ThisArray) or callable(value):
            return value
        if "float" in str(getattr(value, "dtype", "")):
            return ThisArray(value)
        if not isinstance(value, Iterable) or isinstance(value, Mapping | bytes):
            raise TypeError(
                f"{where} must be a glob on names, a list of globs or variables, "
                f"or a predicate, not {value!r}."
            )
        if not (items := tuple(self.clean(item, where) for item in value)):
            raise ValueError(f"{where} is empty, so it matches no parameter. Leave it out.")
        return items

    def variables(self, value: CleanSelector) -> list[CleanSelector]:
        if not isinstance(value, tuple):
            return [value]
        return [x for item in value for x in self.variables(item)]


class AnyFunction(Kind):
    def clean(self, value: object, where: str) -> Callable[..., object]:
        if not callable(value):
            raise TypeError(f"{where} must be a function, not {value!r}.")
        return value


class Pairs(Kind):
    """A mapping, held as pairs because its order matters. Subclasses define `clean_pair`."""

    wanted: str

    def clean(self, value: object, where: str) -> Any:
        pairs = list(value.items()) if isinstance(value, Mapping) else value
        if not isinstance(pairs, list | tuple) or not all(
            isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs
        ):
            raise TypeError(f"{where} must be a mapping {self.wanted}, not {value!r}.")
        if not pairs:
            raise ValueError(f"{where} is empty. Give a mapping {self.wanted}.")
        return tuple(self.clean_pair(key, item, where) for key, item in pairs)

    def clean_pair(self, key: object, item: object, where: str) -> tuple[CleanSelector, object]:
        raise NotImplementedError

    def variables(self, value: Iterable[tuple[CleanSelector, object]]) -> list[CleanSelector]:
        return Selection().variables(tuple(key for key, _ in value))


class Tables(Pairs):
    per_rank = True
    wanted = "from each table's shared variable to its indices"

    def clean_pair(self, key: object, item: object, where: str) -> tuple[CleanSelector, object]:
        if not isinstance(key, SharedVariable) or not getattr(key, "ndim", 0):
            raise TypeError(f"{where} must be a mapping {self.wanted}, but has the key {key!r}.")
        listed: Iterable[object] = [item]
        if isinstance(item, list | tuple) and any(isinstance(x, Variable) for x in item):
            listed = item
        parts = [pt.as_tensor_variable(x) for x in listed]
        for part in parts:
            if "int" not in part.dtype:
                raise TypeError(f"The indices of {key} must be integers, not {part.type}.")
        return key, tuple(parts)


class ByParameter(Pairs):
    """A number for each parameter: from a mapping of selectors, or a function of the variable."""

    wanted = "from selectors to numbers, or a function of the parameter"

    def clean(self, value: object, where: str) -> Any:
        return value if callable(value) else super().clean(value, where)

    def clean_pair(self, key: object, item: object, where: str) -> tuple[CleanSelector, object]:
        return Selection().clean(key, f"Each key of {where}"), self.number(item, f"Each of {where}")

    def number(self, value: object, where: str) -> float:
        value = _NON_NEGATIVE.from_text(value) if isinstance(value, str) else value
        if not isinstance(value := _NON_NEGATIVE.clean(value, where), float):
            raise TypeError(f"{where} must be a plain number, not {value!r}.")
        return value

    def variables(self, value: Any) -> list[CleanSelector]:
        return [] if callable(value) else super().variables(value)


_NON_NEGATIVE = Numeric("a finite number of 0 or more", lambda x: 0 <= x < math.inf)
WHOLE_NUMBER = Numeric("a whole number of 0 or more", lambda x: x >= 0 and x % 1 == 0, True)

# For annotating options. They are `Any` because one annotation serves two sides: the caller gives a
# `NumericValue`, and the rule's function gets a float or a float64 scalar.
Number = Annotated[Any, Numeric()]
NumberOrArray = Annotated[Any, NumericOrArray()]
NumberOrInt = Annotated[Any, Numeric(keeps_int=True)]
NonNegative = Annotated[Any, _NON_NEGATIVE]
Rate = Annotated[Any, replace(_NON_NEGATIVE, is_rate=True)]
PerParameter = Annotated[Any, ByParameter()]
Limit = Annotated[Any, Numeric("a number of 0 or more", lambda x: x >= 0)]
Fraction = Annotated[Any, Numeric("a number in [0, 1)", lambda x: 0 <= x < 1)]
Share = Annotated[Any, Numeric("a number in [0, 1]", lambda x: 0 <= x <= 1)]
Positive = Annotated[Any, Numeric("a finite number above 0", lambda x: 0 < x < math.inf)]
AtLeastOne = Annotated[Any, Numeric("a finite number of 1 or more", lambda x: 1 <= x < math.inf)]
Count = Annotated[Any, WHOLE_NUMBER]
PositiveCount = Annotated[
    Any, Numeric("a whole number of 1 or more", lambda x: x >= 1 and x % 1 == 0, True)
]
PositiveInt = Annotated[Any, Integer(1)]
Seed = Annotated[Any, Integer(0)]
Axis = Annotated[Any, AxisList()]
Selector = Annotated[Any, Selection()]
