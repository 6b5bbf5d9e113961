"""Judges a Gaussian fit by short HMC runs.

Importance ratios cannot be the judge: they look even where the fit has no draws in a long tail.
"""

from dataclasses import dataclass, field

import numpy as np

from optrules.minimizing.convergence import Progress
from optrules.variational.density import Density
from optrules.variational.gaussian import Gaussian

# A fit is good if each mean is within this many SDs, and each SD within this factor.
_MEAN_ERROR, _SD_FACTOR = 0.25, 1.25
_DRAWS, _BLOCK = 1000, 100
_CHAINS, _WARM_UP, _KEPT, _MOST_LEAPS = 50, 10, 20, 16


@dataclass
class Verdict:
    """`faults` describes the worst variables. `stationary` is whether the ELBO is level."""

    elbo: float
    pareto_k: float
    stationary: bool
    faults: list[str] = field(default_factory=list)


def judge(density: Density, q: Gaussian, rng: np.random.Generator, progress: Progress) -> Verdict:
    with np.errstate(all="ignore"):
        z = rng.standard_normal((_DRAWS, q.mean.size))
        logps, slopes = _whitened(density, q, z)
        log_ratios = logps + (z**2).sum(axis=1) / 2 - q.mean.size / 2 + q.entropy
        usable = np.isfinite(log_ratios) & np.isfinite(slopes).all(axis=1)
        if usable.mean() < 0.99:
            fault = f"the log density is not finite at {1 - usable.mean():.0%} of the draws"
            return Verdict(-np.inf, np.inf, False, [fault])
        z, logps, slopes, log_ratios = (x[usable] for x in (z, logps, slopes, log_ratios))
        elbo, fitted = float(log_ratios.mean()), density.variables(q.points(z))
        verdict = Verdict(elbo, _pareto_k(log_ratios), _is_stationary(z, slopes))
        points, moved_freely = _hmc(density, q, z, logps, slopes, rng, progress)
        verdict.faults = _faults(fitted, density.variables(points), len(points) / 2)
        if not verdict.faults and not moved_freely:
            roughest = density.labels[np.mean((slopes + z) ** 2, axis=0).argmax()]
            verdict.faults = [f"the posterior of {roughest} is too far from Gaussian to check"]
        return verdict


def _whitened(density: Density, q: Gaussian, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    logps, slopes = np.empty(len(z)), np.empty(z.shape)
    for rows in (slice(i, i + _BLOCK) for i in range(0, len(z), _BLOCK)):
        logps[rows], grads = density(q.points(z[rows]))
        slopes[rows] = q.whitened(grads)
    return logps, slopes


def _pareto_k(log_ratios: np.ndarray) -> float:
    """The shape of the importance ratios' tail."""
    import arviz

    if np.ptp(log_ratios) < 1e-3:  # The fit is exact, and a tail would be made of rounding.
        return 0.0
    if hasattr(arviz, "psislw"):
        return float(arviz.psislw(log_ratios)[1])
    from arviz_stats.base import array_stats

    try:
        return float(array_stats.psislw(-log_ratios)[1])  # It takes log-likelihoods.
    except ValueError:  # The tail is flat.
        return 0.0


def _is_stationary(z: np.ndarray, slopes: np.ndarray) -> bool:
    """At the best fit, the slopes have mean 0, and -1 as their regression on z."""
    residuals = slopes + z
    for terms, tolerance in [(residuals, _MEAN_ERROR), (residuals * z, _SD_FACTOR**2 - 1)]:
        noise = _noise_limit(z.shape[1]) * terms.std(axis=0) / len(z) ** 0.5
        if (abs(terms.mean(axis=0)) > tolerance + noise).any():
            return False
    return True


def _hmc(
    density: Density,
    q: Gaussian,
    z: np.ndarray,
    logps: np.ndarray,
    slopes: np.ndarray,
    rng: np.random.Generator,
    progress: Progress,
) -> tuple[np.ndarray, bool]:
    """Points from chains that start at draws of the fit, and whether they could move freely.

    If the fit is right, they stay like it, and each quarter turn gives an independent point.
    """
    z, logps, slopes = (x[:_CHAINS] for x in (z, logps, slopes))
    leaps, kept, acceptance = 3, [], []
    for turn in range(_WARM_UP + _KEPT):
        progress.show(f"Checking the fit: {turn / (_WARM_UP + _KEPT):.0%}")
        size = np.pi / 2 / leaps * rng.uniform(0.8, 1.2, (len(z), 1))
        momentum = rng.standard_normal(z.shape)
        energy, new, new_slopes = (momentum**2).sum(axis=1) / 2 - logps, z, slopes
        for _ in range(min(leaps, _MOST_LEAPS)):
            # The fit's own part of the motion is an exact rotation (Shahbaba et al., 2014).
            momentum = momentum + size / 2 * (new_slopes + new)
            cos, sin = np.cos(size), np.sin(size)
            new, momentum = cos * new + sin * momentum, cos * momentum - sin * new
            new_logps, new_slopes = _whitened(density, q, new)
            momentum = momentum + size / 2 * (new_slopes + new)
        gain = energy - (momentum**2).sum(axis=1) / 2 + new_logps
        taken = np.log(rng.random(len(z))) < gain
        z, slopes = np.where(taken[:, None], new, z), np.where(taken[:, None], new_slopes, slopes)
        logps = np.where(taken, new_logps, logps)
        if turn >= _WARM_UP:
            kept.append(q.points(z))
            acceptance.append(taken.mean())
        elif taken.mean() < 0.7:
            leaps *= 2
    return np.concatenate(kept), leaps <= _MOST_LEAPS and np.mean(acceptance) > 0.5


def _faults(
    fitted: dict[str, np.ndarray], better: dict[str, np.ndarray], count: float
) -> list[str]:
    """The three worst variables, against `count` effective draws that are nearer the posterior."""
    limit, found = _noise_limit(sum(x[0].size for x in fitted.values())), []
    for name in (name for name, x in fitted.items() if x.dtype.kind == "f" and x.size):
        mean, sd, tails = _moments(fitted[name])
        true_mean, true_sd, true_tails = _moments(better[name])
        error, spread = abs(mean - true_mean) / true_sd, np.log(sd / true_sd)
        mean_noise = limit * (1 / count + 1 / _DRAWS) ** 0.5
        sd_noise = limit * np.sqrt((true_tails - 1) / count + (tails - 1) / _DRAWS) / 2
        excess = np.maximum(
            error / max(_MEAN_ERROR, mean_noise),
            abs(spread) / np.clip(sd_noise, np.log(_SD_FACTOR), np.log(2)),
        )
        # What is constant, or varies only by rounding, says nothing.
        excess = np.where(np.maximum(sd, true_sd) > 1e-13 * abs(mean), np.nan_to_num(excess), 0)
        at = np.unravel_index(excess.argmax(), excess.shape)
        if excess[at] > 1:
            label = name + (f"[{', '.join(map(str, at))}]" if at else "")
            text = f"{label} (mean off by {error[at]:.2g} SDs, SD {np.exp(spread[at]):.2g} times)"
            found.append((excess[at], text))
    return [text for _, text in sorted(found, reverse=True)[:3]]


def _moments(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Mean, SD and kurtosis."""
    mean, sd = draws.mean(axis=0), draws.std(axis=0)
    return mean, sd, np.mean(((draws - mean) / sd) ** 4, axis=0)


def _noise_limit(count: int) -> float:
    """How many standard errors the largest of so many estimates is seldom off by."""
    return float(np.sqrt(2 * np.log(max(count, 2))) + 1)
