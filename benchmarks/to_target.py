"""Steps and seconds that each rule needs to reach a held-out loss, at its defaults and tuned."""

import argparse
import json
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pytensor
from matplotlib.figure import Figure
from tasks import TASKS, Task

import optrules

MAX_STEPS, TUNING_RUNS, TUNING_SEED, SEEDS = 2000, 6, 0, (1, 2, 3)
CHECKS = set(np.geomspace(10, MAX_STEPS, 90).round().astype(int).tolist())
# These two need a constraint or residuals that are made for the model.
RULES = [
    name for name in optrules.names() if name not in ("natural_gradient", "levenberg_marquardt")
]


class Result(NamedTuple):
    """`steps` and `seconds` are infinite if the target was not reached."""

    steps: float
    loss: float
    seconds: float


@cache
def compiled(task: Task) -> tuple[Any, Any]:
    """One function for the loss and one with the gradients too, which all the rules share."""
    outputs = [task.loss, *pytensor.grad(task.loss, task.params)]
    return tuple(pytensor.function(task.inputs, x, trust_input=True) for x in (task.loss, outputs))


def trainer(task: Task, name: str, rate: Any) -> tuple[Callable[..., Any], Any]:
    rule = optrules.get(name, learning_rate=rate)
    if name == "lbfgs":
        updates = rule(task.loss, task.params)
        return pytensor.function(task.inputs, [], updates=updates), updates
    differentiate = compiled(task)[1]
    loss, *grads = given = [x.type() for x in (task.loss, *task.params)]
    updates = rule(grads, task.params, loss=loss)
    apply = pytensor.function(
        given, [], updates=updates, on_unused_input="ignore", trust_input=True
    )
    return lambda *batch: apply(*differentiate(*batch)), updates


def train(task: Task, step: Any, updates: Any, seed: int, most: float = MAX_STEPS) -> Result:
    rng, seconds, best = np.random.default_rng(seed), 0.0, np.inf
    has_average = any(".average" in name for name in optrules.state_dict(updates))
    task.start(rng)
    optrules.reset(updates)
    for count in range(1, int(min(most, MAX_STEPS)) + 1):
        batch, start = task.draw(rng), time.perf_counter()
        step(*batch)
        seconds += time.perf_counter() - start
        if count in CHECKS:
            with optrules.averaged(updates) if has_average else nullcontext():
                loss = float(compiled(task)[0](*task.held_out))
            if loss <= task.target:
                return Result(count, loss, seconds)
            if not np.isfinite(loss):
                break
            best = min(best, loss)
    return Result(np.inf, best, np.inf)


def measure(task: Task, name: str) -> dict[str, Any]:
    default = optrules.to_config(optrules.get(name))["learning_rate"]
    rate = pytensor.shared(float(default))
    step, updates = trainer(task, name, rate)

    def run(power: int, seed: int, most: float = MAX_STEPS) -> Result:
        rate.set_value(default * 10 ** (power / 2))
        return train(task, step, updates, seed, most)

    # Climb from the default in steps of √10, always next to the best rate so far.
    tried = {0: run(0, TUNING_SEED)}
    for _ in range(TUNING_RUNS - 1):
        best = min(tried, key=tried.__getitem__)
        power = min((max(tried) + 1, min(tried) - 1), key=lambda x: abs(x - best))
        tried[power] = run(power, TUNING_SEED, tried[best].steps)
    best = min(tried, key=tried.__getitem__)
    results = {power: [run(power, seed) for seed in SEEDS] for power in {0, best}}
    return {"default": results[0], "tuned": results[best], "rate": default * 10 ** (best / 2)}


def medians(results: Any, setting: str, field: str) -> dict[str, np.ndarray]:
    """For each rule, its median over the seeds in each task."""
    index, rules = Result._fields.index(field), next(iter(results.values()))
    return {
        name: np.median([[x[index] for x in task[name][setting]] for task in results.values()], 1)
        for name in rules
    }


def report(results: Any, plot: Path) -> None:
    steps = {x: medians(results, x, "steps") for x in ("default", "tuned")}
    seconds = medians(results, "tuned", "seconds")

    def ratio(values: np.ndarray, base: np.ndarray) -> float:
        return float(np.exp(np.log(values / base).mean()))

    def shown(value: float, form: str) -> str:
        return format(value, form) if np.isfinite(value) else "-"

    adamw = steps["tuned"]["adamw"]
    names = sorted(seconds, key=lambda x: ratio(np.minimum(steps["tuned"][x], 1e6), adamw))
    print(f"\n| Rule | {' | '.join(results)} | default | tuned | tuned, seconds |")
    print("|---" * (len(results) + 4) + "|")
    for name in names:
        pairs = zip(steps["default"][name], steps["tuned"][name], seconds[name], strict=True)
        cells = [f"{shown(a, '.0f')} / {shown(b, '.0f')} / {shown(c, '.2f')}" for a, b, c in pairs]
        means = [ratio(x[name], adamw) for x in steps.values()]
        cells += [shown(x, ".2f") for x in (*means, ratio(seconds[name], seconds["adamw"]))]
        print(f"| `{name}` | {' | '.join(cells)} |")

    figure = Figure(figsize=(12, 6), layout="constrained")
    panels = figure.subplots(1, len(results), sharex=True, sharey=True, squeeze=False)[0]
    for i, (task, axes) in enumerate(zip(results, panels, strict=True)):
        for setting, style in [("default", "C1x"), ("tuned", "C0o")]:
            counts = [min(steps[setting][name][i], 2 * MAX_STEPS) for name in names]
            axes.plot(counts, names, style, label=None if i else setting)
        axes.axvline(adamw[i], color="grey", label=None if i else "tuned AdamW")
        axes.axvspan(
            1.3 * MAX_STEPS, 3 * MAX_STEPS, color="0.9", label=None if i else "not reached"
        )
        axes.set(title=task, xscale="log", xlabel="steps to the target", ylim=(len(names), -1))
    figure.legend(loc="outside upper center", ncols=4)
    figure.savefig(plot, dpi=80)
    print(f"Wrote {plot}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--rules", nargs="+", choices=RULES, default=RULES)
    parser.add_argument("--plot", type=Path, default=Path("to_target.png"))
    parser.add_argument(
        "--results", type=Path, help="a JSON file to keep results in, and go on from"
    )
    args = parser.parse_args()
    kept = json.loads(args.results.read_text()) if args.results and args.results.exists() else {}
    rules = list(dict.fromkeys(["adamw", *args.rules]))
    for task_name in args.tasks:
        task, done = TASKS[task_name](), kept.setdefault(task_name, {})
        for name in (x for x in rules if x not in done):
            done[name] = measure(task, name)
            counts = [x.steps for x in done[name]["tuned"]]
            print(f"{task_name}, {name}: {counts} at rate {done[name]['rate']:.2g}", flush=True)
            if args.results:
                args.results.write_text(json.dumps(kept))
    report({x: {name: kept[x][name] for name in rules} for x in args.tasks}, args.plot)
