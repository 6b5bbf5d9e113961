"""`minimize` beside SciPy on NIST's regressions, cold compiles, and `find_map` beside PyMC's."""

import argparse
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import nist
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from real_models import POSTERIORS, build
from scipy.optimize import least_squares, minimize
from timing import cold

import optrules
from optrules.graph.jacobians import jacobian

TIGHT = 1e-15


def with_optrules(make: Callable[[Any], Any]) -> Any:
    def solve(b: Any, r: Any) -> tuple[np.ndarray, int, bool]:
        result = optrules.minimize((r**2).sum(), b, make(r), progressbar=False)
        return b.get_value(), result.evaluations, result.converged

    return solve


def of_vector(b: Any, outputs: Any) -> Any:
    x = b.type()
    return pytensor.function([x], outputs, givens={b: x})


def with_least_squares(**options: Any) -> Any:
    def solve(b: Any, r: Any) -> tuple[np.ndarray, int, bool]:
        exact = jacobian(r, [b], lambda row: [row], pt.eye(len(b.get_value())))
        result = least_squares(of_vector(b, r), b.get_value(), of_vector(b, exact), **options)
        return result.x, result.nfev, result.success

    return solve


def with_lbfgsb(**options: Any) -> Any:
    def solve(b: Any, r: Any) -> tuple[np.ndarray, int, bool]:
        function = of_vector(b, [(r**2).sum(), pt.grad((r**2).sum(), b)])
        result = minimize(function, b.get_value(), jac=True, method="L-BFGS-B", options=options)
        return result.x, result.nfev, result.success

    return solve


SOLVERS = {
    "levenberg_marquardt": with_optrules(lambda r: optrules.levenberg_marquardt(residuals=r)),
    "least_squares": with_least_squares(),
    "least_squares, tight": with_least_squares(ftol=TIGHT, xtol=TIGHT, gtol=TIGHT, max_nfev=10_000),
    "lbfgs": with_optrules(lambda r: optrules.lbfgs),
    "L-BFGS-B": with_lbfgsb(),
    "L-BFGS-B, tight": with_lbfgsb(ftol=0, gtol=0),
}


def regressions() -> None:
    """Uncompiled, so that the seconds are the solvers' own and those of their evaluations."""
    totals: dict[str, Any] = defaultdict(lambda: np.zeros(4))
    print("Digits / evaluations / ms, for the worse and for both starts:", ", ".join(SOLVERS))
    for name in nist.PROBLEMS:
        cells = []
        for label, solve in SOLVERS.items():
            runs = []
            for start in (0, 1):
                began = time.process_time()
                with pytensor.config.change_flags(mode="FAST_COMPILE", cxx=""):
                    found, evaluations, claimed = solve(*nist.graph(name, start))
                runs.append((nist.digits(name, found), evaluations, time.process_time() - began))
                digits = runs[-1][0]
                totals[label] += [digits >= 6, claimed and digits < 4, *runs[-1][1:]]
            digits, evaluations, seconds = zip(*runs, strict=True)
            cells.append(f"{min(digits):.1f} / {sum(evaluations):,} / {1e3 * sum(seconds):,.0f}")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    print("Runs with six digits, successes claimed with under four, evaluations, seconds:")
    for label, (good, wrong, evaluations, seconds) in totals.items():
        print(f"| {label} | {good:.0f} | {wrong:.0f} | {evaluations:,.0f} | {seconds:.1f} |")


def whole_run(name: str, solver: str | None) -> float:
    b, r = nist.graph(name, 0)
    began = time.process_time()
    if solver is None:
        pytensor.function([], [(r**2).sum(), pt.grad((r**2).sum(), b)])()
    else:
        SOLVERS[solver](b, r)
    return time.process_time() - began


def compiles() -> None:
    print("Cold seconds: the bare loss and gradient, and all of minimize with each solver")
    for name in ("Misra1a", "Gauss1", "ENSO"):
        bare, *rest = (cold(whole_run, name, x) for x in (None, "lbfgs", "levenberg_marquardt"))
        print(f"| {name} | {bare:.1f} | {' | '.join(f'{x:.1f}, {x / bare:.2f}' for x in rest)} |")


def mode_of(name: str, ours: bool) -> str:
    with build(name) as model, warnings.catch_warnings(record=True, action="always") as seen:
        began = time.process_time()
        point = (optrules.find_map if ours else pm.find_MAP)(progressbar=False)
        seconds = time.process_time() - began
        warned = any(x.category is optrules.ConvergenceWarning for x in seen)
        with pytensor.config.change_flags(cxx=""):
            logp = model.compile_logp(jacobian=False, mode="FAST_COMPILE")
        loss = -logp({x.name: point[x.name] for x in model.value_vars})
    return f"{loss:.6f}{', warns' * warned} | {seconds:.1f}"


def modes() -> None:
    print("Loss and cold seconds of find_map, and of pm.find_MAP")
    for name in POSTERIORS:
        print(
            f"| {name} | {cold(mode_of, name, True)} | {cold(mode_of, name, False)} |", flush=True
        )


if __name__ == "__main__":
    sections = {x.__name__: x for x in (regressions, compiles, modes)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", choices=[[], *sections])
    warnings.simplefilter("ignore")
    for name in parser.parse_args().sections or sections:
        sections[name]()
