"""Fits a regression with PyMC's default and with `advi`, and plots both against the exact fit."""

import numpy as np
import pymc as pm
from common import options
from matplotlib.figure import Figure
from scipy.stats import norm
from sklearn.datasets import load_diabetes

import optrules

NOISE, PRIOR = 54, 100

if __name__ == "__main__":
    args = options(__doc__, "posterior.png", steps=10_000)
    data = load_diabetes()  # Efron, Hastie, Johnstone and Tibshirani, 2004.
    x = np.column_stack([np.ones(len(data.target)), data.data / data.data.std(axis=0)])
    precision = x.T @ x / NOISE**2 + np.eye(x.shape[1]) / PRIOR**2
    mean = np.linalg.solve(precision, x.T @ data.target / NOISE**2)
    sd = np.diag(precision) ** -0.5
    fits = {"the exact mean-field fit": (mean, sd)}

    rules = {"PyMC's default": pm.adagrad_window, "optrules.advi": optrules.advi(args.steps)}
    with pm.Model():
        pm.Normal("y", x @ pm.Normal("w", 0, PRIOR, shape=len(mean)), NOISE, observed=data.target)
        for name, rule in rules.items():
            approx = pm.fit(args.steps, obj_optimizer=rule, random_seed=0, progressbar=False)
            mu, sigma = fits[name] = approx.mean.eval(), approx.std.eval()
            ratios = (sigma / sd) ** 2
            excess = (mu - mean) @ precision @ (mu - mean) + np.sum(ratios - 1 - np.log(ratios))
            print(f"{name:<16} excess KL {excess / 2:.3f} nats")

    figure = Figure(figsize=(11, 6), layout="constrained")
    for i, title in enumerate(["intercept", *data.feature_names]):
        axes = figure.add_subplot(3, 4, i + 1, title=title, yticks=[])
        centres = [mu[i] for mu, _ in fits.values()]
        grid = np.linspace(min(centres) - 4 * sd[i], max(centres) + 4 * sd[i], 400)
        for (mu, sigma), style in zip(fits.values(), ["k-", "C0-", "C1--"], strict=True):
            axes.plot(grid, norm.pdf(grid, mu[i], sigma[i]), style)
    figure.legend(fits, loc="lower right")
    figure.savefig(args.plot)
    print(f"Wrote {args.plot}")
