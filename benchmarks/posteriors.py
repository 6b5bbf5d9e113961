"""PyMC models of scikit-learn's data sets, each with a way to score an approximation."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pymc as pm
from sklearn import datasets


@dataclass
class Problem:
    """`score` is the excess KL divergence if `exact`, and otherwise that plus a constant."""

    model: Any
    score: Callable[[Any], float]
    exact: bool
    method: str = "advi"


def standardized(x: np.ndarray) -> np.ndarray:
    return (x - x.mean(axis=0)) / x.std(axis=0)


def with_intercept(x: np.ndarray) -> np.ndarray:
    return np.column_stack([np.ones(len(x)), x])


def regression(
    x: np.ndarray,
    y: np.ndarray,
    noise: float | None = None,
    prior: float = 100,
    method: str = "advi",
    batch: int | None = None,
) -> Problem:
    """Linear and normal, so the best fit is known. The noise is that of least squares if None."""
    x = with_intercept(x)
    noise = noise or float(np.std(y - x @ np.linalg.lstsq(x, y)[0]))
    with pm.Model() as model:
        rows, seen = pm.Minibatch(x, y, batch_size=batch) if batch else (x, y)
        w = pm.Normal("w", 0, prior, shape=x.shape[1])
        pm.Normal("y", rows @ w, noise, observed=seen, total_size=len(y) if batch else None)
    # The precision is rootᵀ·root. Forming it would lose half the digits.
    q, root = np.linalg.qr(np.vstack([x / noise, np.eye(x.shape[1]) / prior]))
    mean = np.linalg.solve(root, q[: len(y)].T @ y / noise)
    best = np.linalg.norm(root, axis=0) if method == "advi" else abs(np.diag(root))

    def score(approx: Any) -> float:
        factor = _factor(approx)
        squares = np.sum((root @ (approx.mean.eval() - mean)) ** 2) + np.sum((root @ factor) ** 2)
        return (squares - len(mean)) / 2 - np.log(np.diag(factor) * best).sum()

    return Problem(model, score, True, method)


def _factor(approx: Any) -> np.ndarray:
    (group,) = approx.groups
    return group.L.eval() if hasattr(group, "L") else np.diag(group.std.eval())


def by_elbo(model: Any, method: str = "advi") -> Problem:
    """Scores the negative ELBO on fixed draws whose first two moments are exact."""
    logp = model.compile_logp()

    def score(approx: Any) -> float:
        factor, layout = _factor(approx), approx.groups[0].ordering.values()
        half = np.random.default_rng(0).standard_normal((2000, len(factor)))
        half = half @ np.linalg.inv(np.linalg.cholesky(half.T @ half / len(half))).T
        draws = approx.mean.eval() + np.vstack([half, -half]) @ factor.T
        points = ({name: z[at].reshape(shape) for name, at, shape, _ in layout} for z in draws)
        return -np.mean([logp(x) for x in points]) - np.log(np.diag(factor)).sum()

    return Problem(model, score, False, method)


def diabetes(unit: float = 1, raw: bool = False, **options: Any) -> Problem:
    x, y = datasets.load_diabetes(return_X_y=True, scaled=False)
    return regression(x if raw else standardized(x), y * unit, 54 * unit, 100 * unit, **options)


def first_column(load: Callable[[], Any]) -> Problem:
    table = load().data
    return regression(table[:, 1:], table[:, 0])


def logistic(method: str = "advi") -> Problem:
    x, y = datasets.load_breast_cancer(return_X_y=True)
    x = with_intercept(standardized(x[:, :10]))
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=x @ pm.Normal("w", 0, 2, shape=x.shape[1]), observed=y)
    return by_elbo(model, method)


def hierarchical() -> Problem:
    """Body mass index by age, with a mean for each age that is drawn from a common normal."""
    x, _ = datasets.load_diabetes(return_X_y=True, scaled=False)
    ages, group = np.unique(x[:, 0], return_inverse=True)
    with pm.Model() as model:
        offsets = pm.HalfNormal("tau", 5) * pm.Normal("z", shape=len(ages))
        mean = pm.Normal("mu", 20, 10) + offsets[group]
        pm.Normal("bmi", mean, pm.HalfNormal("sigma", 5), observed=x[:, 2])
    return by_elbo(model)


PROBLEMS: dict[str, Callable[[], Problem]] = {
    "diabetes": diabetes,
    "diabetes, SDs near 1e-4": partial(diabetes, 4e-5),
    "diabetes, SDs near 1e4": partial(diabetes, 4e3),
    "diabetes, raw inputs": partial(diabetes, raw=True),
    "wine, raw": partial(first_column, datasets.load_wine),
    "breast cancer, raw": partial(first_column, datasets.load_breast_cancer),
    "iris, raw": partial(first_column, datasets.load_iris),
    "linnerud, raw": partial(first_column, datasets.load_linnerud),
    "diabetes, minibatches of 32": partial(diabetes, batch=32),
    "diabetes, full rank": partial(diabetes, method="fullrank_advi"),
    "logistic": logistic,
    "logistic, full rank": partial(logistic, "fullrank_advi"),
    "hierarchical": hierarchical,
}
