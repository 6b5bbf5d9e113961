"""Runs NUTS for longer, or with smaller steps, until its draws can be trusted."""

import math
from collections.abc import Callable

import numpy as np

from optrules.minimizing.convergence import Progress
from optrules.variational.diagnostics import diagnose
from optrules.variational.nuts import FULL_DEPTH, Draws, NutsSettings, run_nuts
from optrules.variational.whitened import Whitened

CHAINS = 4
_LEAST_SIZE, _MOST_R_HAT, _MOST_DIVERGING = 250, 1.025, 0.002
_AT_A_WALL = 0.25  # With so many divergences, smaller steps would only meet the same edge later.
_TARGETS = (0.8, 0.95, 0.99)
_MANY_UNKNOWNS, _STRETCHES = 2000, 40
_CRAWLING = 50  # An effective sample size.
# Errors of an SD, and the most draws to make for each. A heavy tail's SD may never settle.
_SD_ERRORS = {0.06: 8000, 0.2: 20_000}


class Chains:
    """`kept` has the draws so far, with the unconstrained "points" and the variables' "values"."""

    def __init__(self, target: Whitened, rng: np.random.Generator, progress: Progress) -> None:
        self._target, self._rng, self._progress = target, rng, progress
        self.kept: Draws = {}
        self.made = 0
        self._ends = self._starts()

    @property
    def count(self) -> int:
        return self.kept["energy"].size if self.kept else 0

    def extend(self, settings: NutsSettings, afresh: bool = False) -> None:
        density, before = self._target.density, self._target.density.evaluations

        def show() -> None:
            count = density.evaluations - before
            self._progress.show(f"Sampling {CHAINS * settings.draws} draws: {count} gradients")

        new = run_nuts(self._target, self._ends, settings, self._rng, density.suits_threads, show)
        z = new.pop("z")
        self._ends, self.made = z[:, -1].copy(), self.made + CHAINS * settings.draws
        new["points"] = self._target.points(z, self._rng)
        new["values"] = density.constrained(new["points"])
        if self.kept and not afresh:
            new = {name: np.concatenate([x, new[name]], axis=1) for name, x in self.kept.items()}
        self.kept = new

    def run(
        self, least: int, most: int, refit: Callable[[np.ndarray], Whitened] | None = None
    ) -> list[str]:
        """Keep at least so many draws, and make at most so many. Returns what is still wrong.

        If the chains crawl, they start again, once, in the space that `refit` finds at their mean.
        """
        wanted, (accept, *higher), afresh = max(least, 2000), _TARGETS, True
        depth = _first_depth(self._ends.shape[1]) if most >= 2 * wanted else FULL_DEPTH
        while True:
            kept = 0 if afresh else self.count
            length = max(min(wanted - kept, most - self.made), least - kept, 8 * CHAINS)
            tune = 100 if not self.made else 200
            self.extend(NutsSettings(tune, -(-length // CHAINS), accept, depth), afresh)
            checks = diagnose(self.kept["points"], self.kept["values"])
            r_hat, size = checks.r_hat.max(), np.nan_to_num(checks.size.min(), nan=1)
            diverging = self.kept["diverging"].mean()
            shortfall = max(_LEAST_SIZE / size, (r_hat - 1) / (_MOST_R_HAT - 1))
            faults = self._faults(shortfall > 1, checks.size, r_hat, diverging, bool(higher))
            for error, limit in _SD_ERRORS.items():
                if self.count < 0.7 * limit:
                    for_sds = (checks.sd_error.max() / error) ** 2
                    shortfall = max(shortfall, min(for_sds, limit / self.count))
            # With long steps, even one divergence can mean a tail that the chains cannot enter.
            slows = bool(higher and diverging > (_MOST_DIVERGING if accept > _TARGETS[0] else 0))
            if self.made >= most or diverging > _AT_A_WALL or not (slows or shortfall > 1):
                return faults
            # Draws with divergences are biased, and those of chains far apart are still warm-up.
            afresh = True
            if slows:
                wanted, depth, (accept, *higher) = self.count, FULL_DEPTH, higher
            elif depth < FULL_DEPTH and size < _LEAST_SIZE / 2:
                depth = FULL_DEPTH
            elif refit and size < _CRAWLING:
                self._target, refit = refit(self.kept["points"].mean(axis=(0, 1))), None
                self._ends = self._starts()
            else:
                wanted, afresh = int(self.count * min(max(1.2 * shortfall, 1.5), 4)), r_hat > 1.5

    def _faults(
        self, is_slow: bool, sizes: np.ndarray, r_hat: float, diverging: float, can_slow: bool
    ) -> list[str]:
        labels, found = np.array(self._target.density.labels), []
        if diverging > _AT_A_WALL:
            return [
                f"{diverging:.0%} of the draws diverged, so the density or its gradient is not "
                "finite just beside them. Look for a probability that rounds to 0 or 1, or for "
                "a limit that no prior states."
            ]
        if diverging > _MOST_DIVERGING and can_slow:
            found.append(
                f"{diverging:.1%} of the draws diverged. Raise max_draws, to allow smaller steps."
            )
        elif diverging > _MOST_DIVERGING:
            found.append(
                f"{diverging:.1%} of the draws diverged, even with small steps. The posterior has "
                "a funnel or a hard edge. Switch a hierarchy between its centred and non-centred "
                "form, or tighten its priors."
            )
        if is_slow:
            worst = list(dict.fromkeys(labels[np.argsort(np.nan_to_num(sizes))[:5]].tolist()))
            cause = (
                "The chains drift or disagree, so the posterior may be improper or have many "
                "modes. Give proper priors, and order any parts that can swap places."
                if r_hat > 1.2
                else "The chains move slowly. Raise max_draws."
            )
            found.append(
                f"R-hat is {r_hat:.2f} and the effective sample size {np.nanmin(sizes):.0f}, at "
                f"worst, for {', '.join(worst)}. {cause}"
            )
        return found

    def _starts(self) -> np.ndarray:
        """Draws of the Gaussian, each moved toward its mean until the density is finite."""
        starts = self._rng.standard_normal((CHAINS, self._target.fits[0].mean.size))
        for z in starts:
            for _ in range(30):
                value, slope = self._target(z)
                if np.isfinite(value + slope.sum()):
                    break
                z /= 2
        return starts


def _first_depth(unknowns: int) -> int:
    """Enough for a standard normal, whose paths of length 2 mix as well as those of a half turn.

    NUTS would go on to twice as many steps, which matters once there are many unknowns.
    """
    step_size = 1.6 / unknowns**0.25
    return math.ceil(math.log2(2 / step_size + 1)) if unknowns > _MANY_UNKNOWNS else FULL_DEPTH


def representative(values: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Places of `count` evenly spread draws among all chains', laid end to end.

    Each stretch takes, of many such sets, the one that brings the means and the variances nearest
    to those of all the draws. With a heavy tail, one set at random can be far from them.
    """
    values = values.reshape(-1, values.shape[-1])
    values = values[:, values.std(axis=0) > 0]
    mean, sd = values.mean(axis=0), values.std(axis=0)
    edges = np.linspace(0, len(values), count + 1).astype(int)
    tries = min(64, 1 + 2**25 // (count * values.shape[1] or 1))
    sets = rng.integers(edges[:-1], edges[1:], (tries, count))

    def errors(places: np.ndarray) -> np.ndarray:
        z = (values[places] - mean) / sd
        return np.hstack([z.sum(axis=-2), (z * z - 1).sum(axis=-2) / 2])

    chosen, total = sets[0].copy(), errors(sets[0])
    for stretch in np.array_split(np.arange(count), _STRETCHES):
        totals = total + (found := errors(sets[:, stretch])) - found[0]
        best = np.argmin((totals**4).sum(axis=1))
        chosen[stretch], total = sets[best, stretch], totals[best]
    return chosen
