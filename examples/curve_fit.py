"""Fits a growth curve to NIST's Rat43 data, with and without a bound on its final size.

The data is the dry weight of onion bulbs and tops over time (Ratkowsky, 1983), from the NIST/ITL
Statistical Reference Datasets.
"""

import json
from pathlib import Path

import numpy as np
import pytensor
import pytensor.tensor as pt
from common import options
from matplotlib.figure import Figure

import optrules
from optrules import box, levenberg_marquardt, non_negative

args = options(__doc__, "curve_fit.png", limit=680)
data = json.loads((Path(__file__).parent.parent / "benchmarks/data/nist.json").read_text())
times, weights = (np.array(data["problems"]["Rat43"][key]) for key in "xy")

start = {"size": 100.0, "shift": 10.0, "rate": 1.0, "shape": 1.0}
size, shift, rate, shape = params = [pytensor.shared(x, name) for name, x in start.items()]
t = pt.dvector("t")
curve = size / (1 + pt.exp(shift - rate * t)) ** (1 / shape)
residuals = curve - weights
positive = non_negative(levenberg_marquardt(residuals=residuals))
rules = {"free": positive, f"size at most {args.limit}": box(positive, 0, args.limit, only="size")}

figure, grid = Figure(layout="constrained"), np.linspace(0, 16, 200)
axes = figure.subplots()
axes.plot(times, weights, "ko")
for label, rule in rules.items():
    result = optrules.minimize((residuals**2).sum(), params, rule, inputs={t: times})
    values = ", ".join(f"{p.name} {p.get_value():.6g}" for p in params)
    print(f"{label}: {result.reason} in {result.steps} steps, with {values}")
    axes.plot(grid, curve.eval({t: grid}), label=f"{label}: sum of squares {result.loss:,.0f}")
axes.set(xlabel="growing time", ylabel="dry weight")
axes.legend()
figure.savefig(args.plot)
print(f"Wrote {args.plot}")
