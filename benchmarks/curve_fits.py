"""`curve_fit` beside SciPy's and lmfit, for accuracy and for speed."""

import argparse
import time
import warnings
from collections.abc import Callable
from typing import Any

import lmfit
import nist
import numpy as np
from scipy import optimize
from timing import cold, race, report

import optrules


def decay(x: Any, size: float, rate: float, floor: float) -> Any:
    return size * np.exp(-rate * x) + floor


def peaks(
    x: Any,
    a: float,
    b: float,
    c: float,
    d: float,
    e: float,
    f: float,
    g: float,
    h: float,
    i: float,
    floor: float,
) -> Any:
    each = [(a, b, c), (d, e, f), (g, h, i)]
    return floor + sum(size * np.exp(-(((x - at) / width) ** 2) / 2) for size, at, width in each)


TRUTHS = {decay: [3, 0.7, 0.5], peaks: [3, 2.5, 0.5, 2, 5, 0.8, 4, 7.5, 0.4, 1]}


def contenders(f: Any, points: int, is_bounded: bool = False) -> dict[str, Callable[[], object]]:
    """Each gives the values and their errors."""
    truth, x, rng = np.array(TRUTHS[f]), np.linspace(0, 10, points), np.random.default_rng(0)
    y, start = f(x, *truth) + rng.normal(0, 0.1, points), truth * rng.uniform(0.9, 1.1, len(truth))
    model, bounds = lmfit.Model(f), (0, 20) if is_bounded else (-np.inf, np.inf)
    params = model.make_params()
    for param, value in zip(params.values(), start, strict=True):
        param.set(value=value, min=bounds[0], max=bounds[1])
    return {
        "SciPy": lambda: optimize.curve_fit(f, x, y, start, bounds=bounds),
        "lmfit": lambda: model.fit(y, params, x=x),
        "optrules": lambda: tuple(optrules.curve_fit(f, x, y, start, bounds=bounds)),
    }


def certified() -> None:
    print("Of NIST's 54 runs: six digits in the values, and also four in the standard errors")
    for label, fit in {"optrules": optrules.curve_fit, "SciPy": optimize.curve_fit}.items():
        digits = [nist.fit_digits(fit, name, start) for name in nist.PROBLEMS for start in (0, 1)]
        right = [errors for values, errors in digits if values >= 6]
        print(f"  {label}: {len(right)}, {sum(x >= 4 for x in right)}")


def first_seconds() -> float:
    fit, start = contenders(decay, 100)["optrules"], time.perf_counter()
    fit()
    return time.perf_counter() - start


def times() -> None:
    print(f"A first fit in a new process: {cold(first_seconds):.3f} s")
    report("A decay, 100 points", race(contenders(decay, 100), 7))
    report("Three peaks, 500 points", race(contenders(peaks, 500), 7))
    report("The same, with bounds", race(contenders(peaks, 500, True), 7))
    large = contenders(peaks, 10**6)
    report("Three peaks, a million points", race({x: large[x] for x in ("SciPy", "optrules")}, 3))


if __name__ == "__main__":
    sections = {x.__name__: x for x in (certified, times)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", choices=[[], *sections])
    warnings.simplefilter("ignore")
    for name in parser.parse_args().sections or sections:
        sections[name]()
