"""Checks the arguments of `curve_fit`, and puts them in one form."""

import inspect
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import partial
from numbers import Real
from operator import methodcaller
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from pytensor.graph.basic import Variable

from optrules.curves.curve_problem import Observations
from optrules.curves.models import are_close
from optrules.defining.spelling import suggestion

Start = ArrayLike | Mapping[str, float] | None
Limits = tuple[ArrayLike, ArrayLike] | Mapping[str, tuple[float | None, float | None]]
_LIMITS = ("maxfev", "max_nfev")
_TUNING = (
    "method",
    "jac",
    "check_finite",
    "ftol",
    "xtol",
    "gtol",
    "x_scale",
    "diff_step",
    "epsfcn",
    "factor",
    "diag",
    "col_deriv",
    "tr_solver",
    "tr_options",
    "jac_sparsity",
    "workers",
    "verbose",
)


def as_x(x: Any, f: Callable[..., Any], values: np.ndarray) -> Any:
    """As in SciPy, anything but a sequence of numbers goes to `f` as it is.

    A column becomes an array too, which is faster and can be checked, unless that changes `f`.
    """
    if isinstance(x, list | tuple | float | int | np.ndarray):
        return _floats(x, "x")
    if hasattr(x, "columns") or not hasattr(x, "__array__"):
        return x

    def curve(convert: Callable[[Any], object], at: np.ndarray) -> Any:
        """None if that fails."""
        with suppress(Exception):
            return f(convert(x), *at)

    as_array, as_column = partial(_floats, name="x"), methodcaller("astype", "float64")
    if curve(as_array, values) is None:  # If x fails too, it may have rows yet to be dropped.
        return as_array(x) if curve(lambda same: same, values) is None else x
    # pandas has its own `std` and indexing. A start of 0 could hide that.
    nonzero = np.where(values == 0, 0.37, values)
    curves = curve(as_array, nonzero), curve(as_column, nonzero)
    if any(isinstance(y, Variable | None) for y in curves) or not np.isfinite(as_array(x)).all():
        return as_array(x)
    return as_array(x) if are_close(*map(np.asarray, curves)) else as_column(x)


def observations(
    xs: Any, y: ArrayLike, sigma: ArrayLike | None, nan_policy: str | None
) -> Observations:
    if nan_policy not in (None, "raise", "omit"):
        raise ValueError(f'nan_policy must be "raise" or "omit", not {nan_policy!r}.')
    ys = _floats(y, "y")
    sigmas = None if sigma is None else _floats(sigma, "sigma")
    if sigmas is not None and sigmas.size == 1:
        sigmas = np.full(ys.shape, sigmas.item())
    if sigmas is not None and sigmas.shape not in (ys.shape, (ys.size, ys.size)):
        raise ValueError(
            f"sigma must be a number, an array like y, or y's covariance. It has shape "
            f"{sigmas.shape}, and y {ys.shape}."
        )
    if nan_policy == "omit":
        if ys.ndim != 1 or not isinstance(xs, np.ndarray) or xs.shape[-1:] != ys.shape:
            raise ValueError('nan_policy="omit" needs a vector y, with an entry of x for each.')
        kept = np.isfinite(ys) & np.isfinite(xs).reshape(-1, len(ys)).all(axis=0)
        xs, ys = xs[..., kept], ys[kept]
        sigmas = None if sigmas is None else sigmas[np.ix_(*[kept] * sigmas.ndim)]
    for name, values in [("x", xs), ("y", ys)]:
        if isinstance(values, np.ndarray) and not (good := np.isfinite(values)).all():
            raise ValueError(
                f"{name} has NaN or infinity, first at {np.argwhere(~good)[0].tolist()}. Drop "
                'those points, or pass nan_policy="omit".'
            )
    return Observations(xs, ys, None if sigmas is None else _root(sigmas, ys))


def _floats(values: Any, name: str) -> np.ndarray:
    if np.iscomplexobj(values):
        raise TypeError(f"{name} must be real. Join its real and imaginary parts.")
    if getattr(getattr(values, "dtype", None), "kind", "f") in "mM":
        raise TypeError(f"{name} holds times. Convert them to numbers in a unit that you choose.")
    try:
        if isinstance(values, np.ma.MaskedArray):
            return np.ma.filled(values.astype("float64"), np.nan)
        return np.array(values, "float64")
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must hold numbers: {error}") from None


def _root(sigma: np.ndarray, y: np.ndarray) -> np.ndarray:
    if sigma.shape == y.shape:  # Infinity gives a point no weight.
        if not (sigma > 0).all():
            raise ValueError(f"sigma must be above 0, but it has {sigma.min()}.")
        return sigma.ravel()
    if not np.isfinite(sigma).all():
        raise ValueError("sigma has NaN or infinity.")
    try:
        return np.linalg.cholesky(sigma)
    except np.linalg.LinAlgError:
        raise ValueError("sigma is a covariance, so it must be positive definite.") from None


def most_steps(max_steps: int, scipy_options: Mapping[str, Any]) -> int:
    """SciPy's other options only tune its own solvers."""
    if unknown := scipy_options.keys() - {*_LIMITS, *_TUNING}:
        raise TypeError(f"curve_fit has no option {min(unknown)!r}.")
    return next((scipy_options[x] for x in _LIMITS if scipy_options.get(x)), max_steps)


def parameter_names(f: Callable[..., object], p0: Start, held: list[str]) -> list[str]:
    """Those of `f` after x. If it takes `*args`, `p0` says how many there are."""
    listed = _signature(f)
    named = [x for x in listed if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)][1:]
    names, is_open = [x.name for x in named], any(x.kind == x.VAR_POSITIONAL for x in listed)
    if isinstance(p0, Mapping):
        needed = [
            i for i, x in enumerate(named, 1) if x.name in [*p0, *held] or x.default is x.empty
        ]
        names = names[: max(needed, default=0)]
        for x in (x for x in named if x.default is not x.empty and x.name not in [*p0, *held]):
            is_number = isinstance(x.default, Real) and not isinstance(x.default, bool)
            if is_number or x.name in names:
                raise ValueError(
                    f"p0 leaves out {x.name}, which has a default in f. Give it a start to fit it, "
                    "or hold it with fixed= or functools.partial."
                )
        names += [x for x in p0 if x not in names and (is_open or not listed)]
    elif p0 is not None:
        count = np.size(p0)
        if (
            listed
            and not is_open
            and not sum(x.default is x.empty for x in named) <= count <= len(named)
        ):
            raise ValueError(f"p0 has {count} values, but f takes {', '.join(names)}.")
        names = [*names, *(f"p{i}" for i in range(len(names), count))][:count]
    if not names:
        raise ValueError("f must take x and then the parameters. If it takes *args, give p0.")
    return names


def held_values(
    f: Callable[..., object], fixed: Collection[str], p0: Start
) -> dict[str, float | None]:
    """None stands for the start. One that has no start is held at its default in `f`."""
    if isinstance(fixed, Mapping):
        return dict(fixed)
    held = dict.fromkeys([fixed] if isinstance(fixed, str) else fixed)
    if held and isinstance(p0, Mapping | None):
        for x in _signature(f):
            if x.name in held and x.name not in (p0 or ()) and x.default is not x.empty:
                held[x.name] = x.default
    return held


def as_start(f: Callable[..., object], p0: Any) -> Start:
    """A pandas column whose labels are those of `f` is a dict."""
    has_names = hasattr(p0, "iloc") and set(p0.keys()) <= {x.name for x in _signature(f)}
    return dict(p0) if has_names else p0


def _signature(f: Callable[..., object]) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(f).parameters.values())
    except ValueError:
        return []


def limits(bounds: Limits | None, names: list[str]) -> tuple[np.ndarray, np.ndarray]:
    pair: Any = (-np.inf, np.inf) if bounds is None else bounds
    if isinstance(pair, Mapping):
        given = _by_name(pair, names, [(None, None)] * len(names), "bounds")
        pair = [
            [sign * np.inf if x[i] is None else x[i] for x in given]
            for i, sign in enumerate([-1, 1])
        ]
    elif hasattr(pair, "lb"):  # SciPy's `Bounds`.
        pair = pair.lb, pair.ub
    try:
        low, high = (np.full(len(names), x, "float64") for x in pair)
    except (TypeError, ValueError):
        raise ValueError(
            f"bounds must be (lows, highs), each a number or one for each of {', '.join(names)}, "
            "or a dict from names to (low, high)."
        ) from None
    for i in np.flatnonzero(~(low <= high)):
        raise ValueError(f"The bounds of {names[i]} leave no value: {low[i]} to {high[i]}.")
    return low, high


def start_within(p0: Start, names: list[str], low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """One that is not given starts at 1, or as near as SciPy would within its bounds."""
    if p0 is None or isinstance(p0, Mapping):
        with np.errstate(invalid="ignore"):
            choices = [(low + high) / 2, low + 1, high - 1, np.ones(len(names))]
        p0 = _by_name(
            p0 or {}, names, np.select(list(np.isfinite(choices)), choices).tolist(), "p0"
        )
    start = _floats(p0, "p0").flatten()
    for i in np.flatnonzero(~(np.isfinite(start) & (low <= start) & (start <= high))):
        raise ValueError(
            f"{names[i]} starts at {start[i]}, but must be finite and in [{low[i]}, {high[i]}]."
        )
    return start


def _by_name(given: Mapping[str, Any], names: list[str], others: list[Any], what: str) -> list[Any]:
    require_known(list(given), names, what)
    return [given.get(name, other) for name, other in zip(names, others, strict=True)]


def require_known(given: list[str], names: list[str], what: str) -> None:
    for name in (x for x in given if x not in names):
        raise ValueError(f"{what} names {name!r}, which f does not take. {suggestion(name, names)}")
