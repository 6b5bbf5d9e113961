"""How close `pm.fit` gets with `optrules.advi`, PyMC's default and tuned Adam, and how fast."""

import argparse
import logging
from typing import Any

import numpy as np
import pymc as pm
import pytensor
from posteriors import PROBLEMS, Problem, diabetes
from timing import race, report

import optrules
from optrules.schedules import cosine

RATES = (0.001, 0.01, 0.1, 1.0)
SEEDS = range(3)


def score(problem: Problem, rule: Any, steps: int = 10_000, seed: int = 0) -> float:
    try:
        approx = pm.fit(
            steps, problem.method, problem.model, seed, obj_optimizer=rule, progressbar=False
        )
    except FloatingPointError:
        return np.inf
    return problem.score(approx)


def row(name: str, problem: Problem, steps: int = 10_000) -> None:
    peaks = [pytensor.shared(rate) for rate in RATES]  # Shared, so that one compilation serves.
    tuned = [score(problem, optrules.adam(learning_rate=cosine(x, steps)), steps) for x in peaks]
    scores = [score(problem, rule, steps) for rule in (pm.adagrad_window, pm.adam)]
    ours = [score(problem, optrules.advi(steps), steps, seed) for seed in SEEDS]
    scores += [min(tuned), ours[0], max(ours)]
    floor = 0 if problem.exact else score(problem, optrules.advi(10 * steps), 10 * steps)
    cells = [f"{x - floor:,.0f}" if 100 <= x - floor < 1e6 else f"{x - floor:.2g}" for x in scores]
    cells[2] += f" ({RATES[np.argmin(tuned)]:g})"
    print(f"| {name}{'' if problem.exact else ' †'} | {' | '.join(cells)} |", flush=True)


def one_mean() -> Any:
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu"), 1, observed=np.linspace(0, 2, 10))
    return model


def spread() -> None:
    print("\n| Rule | fitted SD / exact SD, mean of 20 seeds |\n|---|---|")
    model = one_mean()
    for name, rule in {
        "the default": pm.adagrad_window,
        "`adagrad_window(include_current=False)`": optrules.adagrad_window(include_current=False),
        "`advi()`": optrules.advi(),
    }.items():
        fits = (
            pm.fit(model=model, random_seed=seed, obj_optimizer=rule, progressbar=False)
            for seed in range(20)
        )
        ratios = [x.std.eval().item() * 11**0.5 for x in fits]
        print(f"| {name} | {np.mean(ratios):.3f} ± {np.std(ratios, ddof=1) / 20**0.5:.3f} |")


def speed() -> None:
    rules = {
        "pm.adam": pm.adam,
        "adam": optrules.adam,
        "the default": pm.adagrad_window,
        "adagrad_window": optrules.adagrad_window,
        "advi": optrules.advi(),
    }
    with pm.Model() as wide:
        pm.Normal("w", shape=10_000)
    models = {"1 unknown": one_mean(), "11 unknowns": diabetes().model, "10,000 unknowns": wide}
    for name, model in models.items():
        steps = {
            label: pm.ADVI(model=model).objective.step_function(score=True, obj_optimizer=rule)
            for label, rule in rules.items()
        }
        report(name, race(steps, pause=0))


def accuracy() -> None:
    print("| Model | the default | `pm.adam` | tuned Adam (rate) | `advi` | `advi`, worst seed |")
    print("|---" * 6 + "|")
    row("diabetes, 2,000 steps", diabetes(), 2000)
    for name, make in PROBLEMS.items():
        row(name, make())


if __name__ == "__main__":
    parts = {x.__name__: x for x in (accuracy, spread, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    chosen = parser.parse_args().only
    logging.getLogger("pymc").setLevel(logging.ERROR)
    for part in [parts[chosen]] if chosen else parts.values():
        part()
