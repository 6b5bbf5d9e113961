"""Fits a posterior with `approximate` and with `pm.fit`, and plots both against the reference."""

import sys
from pathlib import Path

import numpy as np
import pymc as pm
from common import options
from matplotlib.figure import Figure
from scipy.stats import norm

import optrules

sys.path.append(str(Path(__file__).parent.parent / "benchmarks"))
from real_models import POSTERIORS, build, compare

MODEL = "logearn_interaction"  # From posteriordb: log earnings by height and sex.
TITLES = ["intercept", "height", "male", "height by male", "sigma"]

if __name__ == "__main__":
    args = options(__doc__, "posterior.png", steps=10_000)
    with build(MODEL):
        fits = {"optrules.approximate": optrules.approximate(random_seed=0).posterior}
        approx = pm.fit(args.steps, random_seed=0, progressbar=False)
        fits["pm.fit"] = approx.sample(1000, random_seed=0).posterior
    reference = POSTERIORS[MODEL]["reference"]
    for name, posterior in fits.items():
        error, ratio = compare(posterior, reference)
        print(f"{name:<22} worst mean off by {error:.2f} SDs, worst SD {ratio:.2f} times the truth")

    figure = Figure(figsize=(11, 6), layout="constrained")
    means, sds = (np.append(reference["beta"][x], reference["sigma"][x]) for x in ("mean", "sd"))
    for i, (title, mean, sd) in enumerate(zip(TITLES, means, sds, strict=True)):
        axes = figure.add_subplot(2, 3, i + 1, title=title, yticks=[])
        grid = np.linspace(mean - 5 * sd, mean + 5 * sd, 51)
        axes.plot(grid, norm.pdf(grid, mean, sd), "k")
        for posterior in fits.values():
            draws = np.column_stack([posterior["beta"][0], posterior["sigma"][0]])[:, i]
            weights = np.full(len(draws), 1 / len(draws) / (grid[1] - grid[0]))
            axes.hist(draws, grid, weights=weights, alpha=0.5)
    figure.legend(["the reference's mean and SD", *fits], loc="lower right")
    figure.savefig(args.plot)
    print(f"Wrote {args.plot}")
