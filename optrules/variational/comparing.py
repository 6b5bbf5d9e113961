"""How near a Gaussian is to the posterior."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from optrules.variational.density import Density
from optrules.variational.gaussian import Gaussian

# A fit is good if each mean is within this many SDs, and each SD within this factor.
_MEAN_ERROR, _SD_FACTOR = 0.25, 1.25
_BLOCK = 100


class OwnDraws(NamedTuple):
    """What a fit's own draws show. They miss a long tail, so they never prove it right.

    `is_level` is whether the ELBO has stopped rising.
    """

    elbo: float = np.nan
    pareto_k: float = np.nan
    is_level: bool = False


def at_own_draws(density: Density, q: Gaussian, count: int, rng: np.random.Generator) -> OwnDraws:
    z = rng.standard_normal((count, q.mean.size))
    logps, slopes = _whitened(density, q, z)
    log_ratios = logps + (z**2).sum(axis=1) / 2 - q.mean.size / 2 + q.entropy
    usable = np.isfinite(log_ratios) & np.isfinite(slopes).all(axis=1)
    if usable.mean() < 0.99:
        return OwnDraws(-np.inf, np.inf)
    z, slopes, log_ratios = (x[usable] for x in (z, slopes, log_ratios))
    return OwnDraws(float(log_ratios.mean()), _pareto_k(log_ratios), _is_stationary(z, slopes))


def is_all_but_exact(density: Density, q: Gaussian, points: np.ndarray) -> bool:
    """At the posterior's draws, the two log densities have the same slopes to a tenth of an SD."""
    z = q.standardized(points)
    return bool((((_whitened(density, q, z)[1] + z) ** 2).mean(axis=0) < 0.1**2).all())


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


def worst_variables(
    fitted: dict[str, np.ndarray],
    better: dict[str, np.ndarray],
    count: float,
    free: Collection[str],
) -> list[str]:
    """The three worst variables, against `count` effective draws that are nearer the posterior."""
    limit, found = _noise_limit(sum(x[0].size for x in fitted.values())), []
    for name in (name for name, x in fitted.items() if x.dtype.kind == "f" and x.size):
        mean, sd, tails = _moments(fitted[name])
        true_mean, true_sd, true_tails = _moments(better[name])
        error, spread = abs(mean - true_mean) / true_sd, np.log(sd / true_sd)
        mean_noise = limit * (1 / count + 1 / len(fitted[name])) ** 0.5
        sd_noise = limit * np.sqrt((true_tails - 1) / count + (tails - 1) / len(fitted[name])) / 2
        excess = np.maximum(
            error / max(_MEAN_ERROR, mean_noise),
            abs(spread) / np.clip(sd_noise, np.log(_SD_FACTOR), np.log(2)),
        )
        # What is constant, or varies only by rounding, says nothing.
        excess = np.where(np.maximum(sd, true_sd) > 1e-13 * abs(mean), np.nan_to_num(excess), 0)
        if name not in free:  # Nor does a deterministic whose tails leave its SD unknown.
            excess = np.where(sd_noise < np.log(2), excess, 0)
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
