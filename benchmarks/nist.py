"""NIST's nonlinear regressions as PyTensor graphs. data/README.md credits them."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt

PROBLEMS = json.loads((Path(__file__).parent / "data/nist.json").read_text())["problems"]


def residuals(name: str, b: Any, xp: Any) -> Any:
    return _curve(name, b, xp) - np.array(PROBLEMS[name]["y"])


def _curve(name: str, b: Any, xp: Any) -> Any:
    """Each model is a formula in b1, b2 and so on."""
    problem = PROBLEMS[name]
    names = {x: getattr(xp, x) for x in ("exp", "cos", "sin", "arctan")} | {"pi": np.pi}
    names |= {key: np.array(problem[key]) for key in ("x", "x2") if key in problem}
    names |= {f"b{i + 1}": b[i] for i in range(len(problem["certified"]))}
    return eval(problem["model"], names)


def graph(name: str, start: int, units: Any = 1.0) -> tuple[Any, Any]:
    """The parameter vector, counted in `units`, and the residuals."""
    b = pytensor.shared(np.array(PROBLEMS[name]["starts"][start]) / units, "b")
    return b, residuals(name, b * units, pt)


def digits(name: str, found: np.ndarray) -> float:
    """How many are correct in the worst parameter. NIST certifies 11."""
    error = np.nan_to_num(abs(found / PROBLEMS[name]["certified"] - 1), nan=1).max()
    return float(np.clip(-np.log10(max(error, 1e-11)), 0, 11))


def fit_digits(curve_fit: Any, name: str, start: int) -> tuple[float, float]:
    """Those of the values and of their standard errors, from SciPy's `curve_fit` or one like it."""
    problem = PROBLEMS[name]
    y = np.array(problem["y"])

    def f(_: object, *b: Any) -> Any:
        return _curve(name, b, np)

    try:
        values, covariance = curve_fit(f, 0 * y, y, problem["starts"][start])
    except RuntimeError:
        return 0, 0
    error = np.nan_to_num(abs(covariance.diagonal() ** 0.5 / problem["sd"] - 1), nan=1).max()
    return digits(name, values), float(-np.log10(max(error, 1e-11)))
