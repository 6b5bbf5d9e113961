"""Fits a growth curve to NIST's Rat43 data, and prints and plots the result.

The data is the dry weight of onion bulbs and tops over time (Ratkowsky, 1983), from the NIST/ITL
Statistical Reference Datasets.
"""

import json
from pathlib import Path

import numpy as np
from common import options

import optrules


def growth(time: np.ndarray, size: float, shift: float, rate: float, shape: float) -> np.ndarray:
    return size / (1 + np.exp(shift - rate * time)) ** (1 / shape)


args = options(__doc__, "curve_fit.png")
data = json.loads((Path(__file__).parent.parent / "benchmarks/data/nist.json").read_text())
times, weights = (data["problems"]["Rat43"][key] for key in "xy")

fit = optrules.curve_fit(growth, times, weights, {"size": 100, "shift": 10}, bounds=(0, np.inf))
print(fit)
figure = fit.plot()
figure.axes[0].set(ylabel="dry weight")
figure.axes[1].set(xlabel="growing time")
figure.savefig(args.plot)
print(f"Wrote {args.plot}")
