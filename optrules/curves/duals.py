"""Exact derivatives of a NumPy function, by calling it on values that carry their own slopes.

Nothing is recorded or cached, so a Python branch or a changed global is always followed.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from scipy import special

Slopes = dict[int, Any]

# For each argument: its slope's factor, from the arguments and the result.
_FACTORS: dict[np.ufunc, tuple[Callable[..., Any], ...]] = {
    np.add: (lambda a, b, y: 1, lambda a, b, y: 1),
    np.subtract: (lambda a, b, y: 1, lambda a, b, y: -1),
    np.multiply: (lambda a, b, y: b, lambda a, b, y: a),
    np.divide: (lambda a, b, y: 1 / b, lambda a, b, y: y * (-1 / b)),
    np.power: (lambda a, b, y: b * a ** (b - 1), lambda a, b, y: special.xlogy(y, a)),
    np.maximum: (lambda a, b, y: a >= b, lambda a, b, y: a < b),
    np.minimum: (lambda a, b, y: a <= b, lambda a, b, y: a > b),
    np.hypot: (lambda a, b, y: a / y, lambda a, b, y: b / y),
    np.arctan2: (lambda a, b, y: b / (a * a + b * b), lambda a, b, y: -a / (a * a + b * b)),
    np.logaddexp: (lambda a, b, y: np.exp(a - y), lambda a, b, y: np.exp(b - y)),
    np.positive: (lambda a, y: 1,),
    np.negative: (lambda a, y: -1,),
    np.absolute: (lambda a, y: np.copysign(1, a),),
    np.reciprocal: (lambda a, y: -y * y,),
    np.square: (lambda a, y: 2 * a,),
    np.sqrt: (lambda a, y: 0.5 / y,),
    np.exp: (lambda a, y: y,),
    np.expm1: (lambda a, y: y + 1,),
    np.log: (lambda a, y: 1 / a,),
    np.log2: (lambda a, y: 1 / (a * np.log(2)),),
    np.log10: (lambda a, y: 1 / (a * np.log(10)),),
    np.log1p: (lambda a, y: 1 / (1 + a),),
    np.sin: (lambda a, y: np.cos(a),),
    np.cos: (lambda a, y: -np.sin(a),),
    np.tan: (lambda a, y: 1 + y * y,),
    np.arcsin: (lambda a, y: (1 - a * a) ** -0.5,),
    np.arccos: (lambda a, y: -((1 - a * a) ** -0.5),),
    np.arctan: (lambda a, y: 1 / (1 + a * a),),
    np.sinh: (lambda a, y: np.cosh(a),),
    np.cosh: (lambda a, y: np.sinh(a),),
    np.tanh: (lambda a, y: np.cosh(a) ** -2,),
    special.expit: (lambda a, y: y * special.expit(-a),),
    special.erf: (lambda a, y: 2 / np.pi**0.5 * np.exp(-a * a),),
    special.erfc: (lambda a, y: -2 / np.pi**0.5 * np.exp(-a * a),),
    special.gamma: (lambda a, y: y * special.digamma(a),),
    special.gammaln: (lambda a, y: special.digamma(a),),
}
_STEPWISE = {np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal, np.sign}


def _unary(function: np.ufunc, x: "Dual") -> "Dual":
    result, (factor,) = function(x.value), _FACTORS[function]
    return Dual(result, _scaled(x.slopes, factor(x.value, result)))


def _binary(function: np.ufunc, first: Any, second: Any) -> "Dual":
    # Arithmetic on an array of objects would go through all the data, one float at a time.
    for x, other in ((first, second), (second, first)):
        if type(other) is float and type(x) is Dual and x.is_in_an_array:
            raise TypeError("An array of objects cannot compute with derivatives.")
    a, b = _value(first), _value(second)
    result, (by_a, by_b) = function(a, b), _FACTORS[function]
    left = _scaled(first.slopes, by_a(a, b, result)) if type(first) is Dual else {}
    right = _scaled(second.slopes, by_b(a, b, result)) if type(second) is Dual else {}
    slopes = left | right
    for i in left.keys() & right.keys():
        slopes[i] = left[i] + right[i]
    return Dual(result, slopes)


def _scaled(slopes: Slopes, factor: Any) -> Slopes:
    is_one = type(factor) is int and factor == 1
    return slopes if is_one else {i: slope * factor for i, slope in slopes.items()}


class Dual(NDArrayOperatorsMixin):
    """`slopes` has the derivative by each parameter that it depends on. Those broadcast to it.

    Whatever would lose the slopes, such as `float`, raises `TypeError`.
    """

    __slots__ = ("is_in_an_array", "slopes", "value")

    def __init__(self, value: Any, slopes: Slopes) -> None:
        # Another library's array, such as one with units, may have its own arithmetic.
        is_plain = type(value) is np.ndarray or isinstance(value, np.number)
        if not (is_plain or hasattr(value, "iloc")) or value.dtype.kind != "f":
            raise TypeError("Derivatives pass only through NumPy's and pandas' floats.")
        self.value, self.slopes, self.is_in_an_array = value, slopes, False

    def __array__(self, dtype: object = None, copy: object = None) -> np.ndarray:
        """A number may be an object in an array, as a coefficient of `np.polyval` is."""
        if self.value.ndim or dtype not in (None, object):
            raise TypeError("An array of numbers cannot hold derivatives.")
        holder, self.is_in_an_array = np.empty((), object), True
        holder.fill(self)
        return holder

    def __bool__(self) -> bool:
        return bool(self != 0)

    # The commonest operators go past NumPy's dispatch, which takes as long as a small array's work.
    def __neg__(self) -> "Dual":
        return _unary(np.negative, self)

    def __add__(self, other: object) -> "Dual":
        return _binary(np.add, self, other)

    def __mul__(self, other: object) -> "Dual":
        return _binary(np.multiply, self, other)

    def __truediv__(self, other: object) -> "Dual":
        return _binary(np.divide, self, other)

    def __pow__(self, other: Any) -> Any:
        is_square = isinstance(other, int | float) and other == 2
        return _unary(np.square, self) if is_square else np.power(self, other)

    def __array_ufunc__(self, function: np.ufunc, method: str, *args: Any, **options: Any) -> Any:
        # `y += x` names y as `out`, and then takes the result in its place.
        if method != "__call__" or options.keys() - {"out"}:
            return NotImplemented
        if function in (np.equal, np.not_equal):
            _refuse_special_case(*args)
        if function in _STEPWISE:
            return function(*map(_value, args))
        if function not in _FACTORS:
            return NotImplemented
        return (_unary if len(args) == 1 else _binary)(function, *args)

    def __array_function__(self, function: Any, types: object, args: Any, options: Any) -> Any:
        if function is np.where and len(args) == 3:
            condition, *choices = args
            slopes = [getattr(x, "slopes", {}) for x in choices]
            result = Dual(np.where(*map(_value, args)), {})
            for i in slopes[0] | slopes[1]:
                result.slopes[i] = np.where(_value(condition), *(x.get(i, 0) for x in slopes))
            return result
        if function is np.clip and len(args) == 3 and not options:
            value, low, high = args
            value = value if low is None else np.maximum(value, low)
            return value if high is None else np.minimum(value, high)
        if function in (np.sum, np.mean, np.cumsum, np.ravel) and args[0] is self:
            return self._mapped(lambda x: function(x, *args[1:], **options))
        return NotImplemented

    def __getitem__(self, index: Any) -> "Dual":
        return self._mapped(lambda x: x[index])

    def ravel(self) -> "Dual":
        return self._mapped(np.ravel)

    def _mapped(self, linear: Callable[[np.ndarray], np.ndarray]) -> "Dual":
        shape = np.shape(self.value)
        slopes = {i: linear(np.broadcast_to(x, shape)) for i, x in self.slopes.items()}
        return Dual(linear(self.value), slopes)


def _value(x: object) -> Any:
    return x.value if isinstance(x, Dual) else x


def _refuse_special_case(first: object, second: object) -> None:
    """A formula for one exact value, or a result that was cached for it, has the wrong slopes."""
    if np.any(is_equal := np.equal(_value(first), _value(second))):
        slopes = _binary(np.subtract, first, second).slopes.values()
        if any(np.any(is_equal & (slope != 0)) for slope in slopes):
            raise TypeError("A value with derivatives was found equal to another.")
