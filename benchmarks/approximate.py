"""`approximate` beside nutpie, each in a new process with an empty cache."""

import argparse
import json
import logging
import time
import warnings
from typing import Any

import numpy as np
import nutpie
from large_models import LARGE, many_groups
from real_models import DATA, MODELS, REFERENCES, build, compare
from timing import cold, peak_memory

import optrules

MOST_SECONDS = 240


def problem(name: str) -> tuple[Any, dict[str, Any]]:
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    return LARGE[name]() if name in LARGE else (build(name), REFERENCES[name])


def write_reference(name: str) -> None:
    model, path = build(name), DATA / "references.json"
    # From jittered coefficients, chains can stick on a steep slope.
    jitter = {x for x in model.free_RVs if x.name != "beta"}
    compiled = nutpie.compile_pymc_model(model, jitter_rvs=jitter)
    options = {"draws": 25_000, "tune": 1000, "target_accept": 0.9, "progress_bar": False}
    draws, known = nutpie.sample(compiled, chains=4, seed=1, **options).posterior, {}
    for x in model.unobserved_RVs:
        values = draws[x.name].values
        mean, sd = values.mean(axis=(0, 1)), values.std(axis=(0, 1))
        if (values.mean(axis=1).std(axis=0) > 0.1 * sd).any():
            raise RuntimeError(f"nutpie's chains disagree on {x.name} in {name}.")
        known[x.name] = {"mean": mean.tolist(), "sd": sd.tolist()}
    path.write_text(json.dumps(json.loads(path.read_text()) | {name: known}) + "\n")


def ours(name: str, seeds: int) -> tuple[float, str]:
    """The first seed's seconds, and the worst of all seeds' results."""
    (model, reference), seconds, results = problem(name), [], []
    for seed in range(seeds):
        start = time.perf_counter()
        posterior = optrules.approximate(model, random_seed=seed, progressbar=False).posterior
        seconds.append(time.perf_counter() - start)
        results.append((*compare(posterior, reference), posterior.attrs["reliable"]))
    errors, ratios, verdicts = zip(*results, strict=True)
    ratio = max(ratios, key=lambda x: abs(np.log(x)))
    return seconds[0], f"{max(errors):.2f} / {ratio:.2f}" + ("" if all(verdicts) else ", warns")


def theirs(name: str) -> tuple[float, str]:
    """Of nutpie's faster adaptation. Both count the one compilation."""
    (model, reference), start = problem(name), time.perf_counter()
    compiled = nutpie.compile_pymc_model(model)
    compiling, best, text = time.perf_counter() - start, MOST_SECONDS, "unfinished"
    for adaptation in ("low_rank", "diag") if compiled.n_dim < 500 else ("diag", "low_rank"):
        start, options = time.perf_counter(), {"progress_bar": False, "blocking": False}
        sampler = nutpie.sample(compiled, chains=4, seed=1, adaptation=adaptation, **options)
        try:
            posterior = sampler.wait(timeout=best).posterior
        except TimeoutError:
            sampler.cancel()
            continue
        if (seconds := time.perf_counter() - start) < best:
            best, (error, ratio) = seconds, compare(posterior, reference)
            text = f"{error:.2f} / {ratio:.2f}" + ", low rank" * (adaptation == "low_rank")
    return compiling + best, text


def peak_gigabytes(people: int) -> float:
    optrules.approximate(many_groups(people)[0], random_seed=0, progressbar=False)
    return peak_memory() / 1e9


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", choices=[[], *MODELS, *LARGE, "memory"])
    parser.add_argument("--seeds", type=int, default=5)
    args, ratios = parser.parse_args(), []
    print("| Model | `approximate` | Seconds | nutpie | Seconds | Ratio |")
    for name in args.models or [*MODELS, *LARGE, "memory"]:
        if name == "memory":
            for people in (1250, 2500, 5000):
                print(f"{2 * people + 6} unknowns: {cold(peak_gigabytes, people):.2f} GB")
            continue
        if name in MODELS and name not in REFERENCES:
            write_reference(name)
        (seconds, text), (other, other_text) = cold(ours, name, args.seeds), cold(theirs, name)
        ratios += [seconds / other] * (name in MODELS)
        cells = name, text, f"{seconds:.1f}", other_text, f"{other:.1f}", f"{seconds / other:.2f}"
        print(f"| {' | '.join(cells)} |", flush=True)
    if ratios:
        print(f"Ratio of seconds: {np.median(ratios):.2f} at the median, {max(ratios):.2f} at most")
