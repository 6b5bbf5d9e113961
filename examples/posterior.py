"""Fits a hierarchical model with `approximate`, and plots the result against a long run of NUTS."""

import sys
from pathlib import Path

import numpy as np
from common import options
from matplotlib.figure import Figure
from scipy.stats import norm

import optrules

sys.path.append(str(Path(__file__).parent.parent / "benchmarks"))
from real_models import REFERENCES, build, compare

MODEL = "radon_like"  # A regression with an intercept for each of 85 groups.

if __name__ == "__main__":
    args = options(__doc__, "posterior.png", steps=1000)
    model, reference = build(MODEL), REFERENCES[MODEL]
    fits = {
        "approximate": optrules.approximate(model, draws=args.steps, random_seed=0),
        "its Gaussian alone": optrules.approximate(model, max_draws=0, random_seed=0),
    }
    figure = Figure(figsize=(11, 6), layout="constrained")
    panels = figure.subplot_mosaic([["mu", "tau", "b", "sigma"], ["z"] * 4])
    for name in ("mu", "tau", "b", "sigma"):
        (mean,), (sd,) = reference[name]["mean"], reference[name]["sd"]
        grid = np.linspace(mean - 4 * sd, mean + 4 * sd, 41)
        panels[name].set(title=name, yticks=[])
        panels[name].plot(grid, norm.pdf(grid, mean, sd), "k")
        for fit in fits.values():
            panels[name].hist(fit.posterior[name].values.ravel(), grid, density=True, alpha=0.5)
    order, z = np.argsort(reference["z"]["mean"]), fits["approximate"].posterior["z"].values
    known, groups = (np.take(reference["z"][x], order) for x in ("mean", "sd")), np.arange(85)
    panels["z"].set(title="each group's effect, ± 1 SD", xticks=[])
    panels["z"].errorbar(groups, *known, fmt="k.")
    panels["z"].errorbar(groups + 0.3, z.mean((0, 1))[order], z.std((0, 1))[order], fmt=".")
    figure.legend(["the reference's mean and SD", *fits], loc="outside lower center", ncols=3)
    figure.savefig(args.plot)
    for name, fit in fits.items():
        error, ratio = compare(fit.posterior, reference)
        print(f"{name:<19} worst mean off by {error:.2f} SDs, worst SD {ratio:.2f} times the truth")
    print(f"Wrote {args.plot}")
