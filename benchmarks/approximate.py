"""`approximate` beside other fits of real posteriors: python benchmarks/approximate.py [model ...]

Each fit is a new process with an empty cache.
"""

import argparse
import json
import logging
import resource
import signal
import time
import warnings
from concurrent.futures.process import BrokenProcessPool
from typing import Any

import arviz
import numpy as np
import nutpie
import pymc as pm
import pymc_extras as pmx
from pymc_extras.inference import fit_dadvi
from real_models import DATA, MODELS, POSTERIORS, build, compare, group_effects
from timing import cold

import optrules

REFERENCES = DATA / "references.json"
MOST_SECONDS = 90
QUIET = {"random_seed": 1, "progressbar": False}


def by_nutpie(jitter: Any = None, **options: Any) -> Any:
    compiled = nutpie.compile_pymc_model(pm.modelcontext(None), jitter_rvs=jitter)
    return nutpie.sample(compiled, chains=4, seed=1, progress_bar=False, **options)


METHODS = {
    "approximate": lambda: optrules.approximate(**QUIET),
    "pm.fit": lambda: pm.fit(**QUIET).sample(1000),
    "pathfinder": lambda: pmx.fit_pathfinder(**QUIET),
    "DADVI": lambda: fit_dadvi(**QUIET),
    "Laplace": lambda: pmx.fit_laplace(**QUIET),
    "nutpie": by_nutpie,
}


def reference(name: str) -> dict[str, Any]:
    """posteriordb's, or else 20,000 draws of nutpie, which are kept."""
    if name in POSTERIORS:
        return POSTERIORS[name]["reference"]
    kept = json.loads(REFERENCES.read_text()) if REFERENCES.exists() else {}
    if name not in kept:
        with build(name) as model:
            # From jittered coefficients, chains can stick on a steep slope.
            jitter = {x for x in model.free_RVs if x.name != "beta"}
            draws = by_nutpie(jitter, draws=5000, tune=1000, target_accept=0.9).posterior
        if max(float(x.max()) for x in arviz.rhat(draws).data_vars.values()) > 1.01:
            raise RuntimeError(f"nutpie's chains disagree on {name}.")
        kept[name] = {
            x.name: {
                "mean": draws[x.name].values.mean(axis=(0, 1)).tolist(),
                "sd": draws[x.name].values.std(axis=(0, 1)).tolist(),
            }
            for x in model.unobserved_RVs
        }
        REFERENCES.write_text(json.dumps(kept) + "\n")
    return kept[name]


def timed(model: Any, method: str) -> tuple[Any, float]:
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    start = time.perf_counter()
    with model:
        return METHODS[method]().posterior, time.perf_counter() - start


def within_time(name: str, method: str) -> str:
    try:
        return cold(cell, name, method)
    except BrokenProcessPool:
        return f"over {MOST_SECONDS} s"


def cell(name: str, method: str) -> str:
    signal.alarm(MOST_SECONDS)  # It ends the process, even inside compiled code.
    try:
        posterior, seconds = timed(build(name), method)
    except Exception as error:
        return type(error).__name__
    error, ratio = compare(posterior, reference(name))
    text = f"{error:.2g} / {ratio:.3g} / {seconds:.1f}"
    if method == "approximate":
        verdict = "reliable" if posterior.attrs["reliable"] else "warns"
        text += f" | {verdict} | {posterior.attrs['gradient_evaluations']:,}"
    return text


def at_scale(groups: int, method: str) -> str:
    model, sd = group_effects(groups)
    posterior, seconds = timed(model, method)
    ratios = posterior["beta"].values.std(axis=(0, 1)) / sd
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    return (
        f"{method}, {groups:,} groups: {seconds:.1f} s, {peak:.2f} GB, SDs {np.min(ratios):.2f} to "
        f"{np.max(ratios):.2f} of exact, reliable: {posterior.attrs.get('reliable')}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", choices=[[], *MODELS, "scale"])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    args = parser.parse_args()
    print(f"Worst error / worst SD ratio / seconds, for {', '.join(args.methods)}")
    for name in args.models or [*MODELS, "scale"]:
        if name == "scale":
            for case in [(1000, "approximate"), (1000, "nutpie"), (10_000, "approximate")]:
                print(cold(at_scale, *case), flush=True)
            continue
        reference(name)
        unknowns = sum(x.size for x in build(name).initial_point().values())
        cells = " | ".join(within_time(name, method) for method in args.methods)
        print(f"| {name} ({unknowns:,}) | {cells} |", flush=True)
