"""Two large synthetic models, each with a reference that needs no sampler."""

from typing import Any

import numpy as np
import pymc as pm
from real_models import slopes
from scipy import optimize
from scipy.special import expit

Reference = dict[str, dict[str, Any]]


def many_rows(rows: int = 100_000) -> tuple[pm.Model, Reference]:
    """A logistic regression on 50 predictors. So many rows make Laplace's method exact."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, 50)) + 0.5 * rng.standard_normal((rows, 1))
    y = rng.random(rows) < expit(x @ rng.normal(0, 0.2, 50))
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=x @ pm.Normal("beta", shape=50), observed=y)
    mean = np.zeros(50)
    for _ in range(10):
        p = expit(x @ mean)
        covariance = np.linalg.inv(x.T * (p * (1 - p)) @ x + np.eye(50))
        mean += covariance @ (x.T @ (y - p) - mean)
    return model, {"beta": {"mean": mean, "sd": covariance.diagonal() ** 0.5}}


def many_groups(people: int = 5000) -> tuple[pm.Model, Reference]:
    """`slopes` for more people. Their effects integrate out, and Laplace's method does the rest."""
    rng = np.random.default_rng(0)
    age = rng.uniform(8, 14, (people, 1)) + np.arange(5.0)
    x = np.stack([np.ones_like(age), age], axis=2)

    def factor(theta: np.ndarray) -> np.ndarray:
        return np.array(
            [[theta[2], 0], [theta[3] * theta[4], theta[3] * (1 - theta[4] ** 2) ** 0.5]]
        )

    truth = np.array([80, 5, 8, 0.8, -0.5, 3])
    effects = truth[:2] + rng.standard_normal((people, 2)) @ factor(truth).T
    y = np.einsum("pti,pi->pt", x, effects) + truth[5] * rng.standard_normal(age.shape)
    with pm.Model() as model:
        slopes(age, y)

    def given(theta: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """Minus the log marginal density, and the means and variances of z."""
        design, rest = x @ factor(theta) / theta[5], (y - x @ theta[:2]) / theta[5]
        covariance = np.linalg.inv(design.mT @ design + np.eye(2))
        pull = np.einsum("pti,pt->pi", design, rest)
        mean = np.einsum("pij,pj->pi", covariance, pull)
        squares = np.sum(rest**2) - np.sum(mean * pull) - np.linalg.slogdet(covariance)[1].sum()
        prior = np.sum((theta / [100, 100, 20, 2, np.inf, 10]) ** 2)
        value = (squares + prior) / 2 + y.size * np.log(theta[5])
        return value, mean, covariance.diagonal(0, 1, 2)

    def slope(theta: np.ndarray) -> np.ndarray:
        steps = 1e-4 * np.eye(6)
        return np.array([given(theta + h)[0] - given(theta - h)[0] for h in steps]) / 2e-4

    mode = truth.copy()
    for _ in range(6):
        covariance = np.linalg.inv(optimize.approx_fprime(mode, slope, 1e-4))
        mode -= covariance @ slope(mode)
    draws = rng.multivariate_normal(0 * mode, (covariance + covariance.T) / 2, 200)
    _, means, variances = zip(*map(given, mode + np.vstack([draws, -draws])), strict=True)
    parts = {"beta": [0, 1], "tau": [2, 3], "rho": [4], "sigma": [5]}
    known = {k: {"mean": mode[i], "sd": covariance.diagonal()[i] ** 0.5} for k, i in parts.items()}
    sd = np.sqrt(np.var(means, axis=0) + np.mean(variances, axis=0))
    return model, known | {"z": {"mean": np.mean(means, axis=0).T, "sd": sd.T}}


LARGE = {"many_rows": many_rows, "many_groups": many_groups}
