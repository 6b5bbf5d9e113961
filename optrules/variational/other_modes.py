"""Looks for more modes of a posterior, from many starting points."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import optimize

from optrules.minimizing.convergence import Progress
from optrules.variational.ascent import Ascent
from optrules.variational.chains import Chains
from optrules.variational.density import Density
from optrules.variational.gaussian import Gaussian
from optrules.variational.nuts import NutsSettings
from optrules.variational.whitened import Whitened

MOST_MODES = 8
_NEGLIGIBLE = 10  # In nats of ELBO below the best.
_BLUR = 0.3


class Fit(NamedTuple):
    q: Gaussian
    elbo: float


def fits_of_modes(
    density: Density, first: Ascent, rng: np.random.Generator, progress: Progress
) -> list[Fit]:
    """A Gaussian for each mode that has some mass, the heaviest first. One more than the most."""
    fits, failures = [Fit(first.q, first.elbo)], 0
    most_failures = 1 if density.is_costly or first.q.rest.size else 3
    for peak in _other_peaks(density, first.q, rng, progress):
        if failures == most_failures or len(fits) > MOST_MODES:
            break
        if any(_is_near(x.q.standardized(peak)) for x in fits):
            continue
        ascent = Ascent(density, first.q.dense, rng, progress, peak)
        try:
            ascent.run()
        except ValueError:  # It lies on the edge of the support, or on a far plateau.
            failures += 1
            continue
        q, best = ascent.q, max(x.elbo for x in fits)
        is_known = any(
            _is_near(x.q.standardized(q.mean)) and _is_near(q.standardized(x.q.mean)) for x in fits
        )
        if is_known or not ascent.elbo > best - _NEGLIGIBLE:
            failures += 1
        else:
            fits.append(Fit(q, ascent.elbo))
    fits.sort(key=lambda x: -x.elbo)
    fits = [x for x in fits if x.elbo >= fits[0].elbo - _NEGLIGIBLE]
    return _apart_from_the_first(density, fits, rng, progress) if fits[1:] else fits


def _apart_from_the_first(
    density: Density, fits: list[Fit], rng: np.random.Generator, progress: Progress
) -> list[Fit]:
    """A curved ridge has room for several fits, but every chain runs along all of it."""
    chains = Chains(Whitened(density, [fits[0].q], [0]), rng, progress)
    chains.extend(NutsSettings(tune=50, draws=100, max_depth=6))
    means, sds = chains.kept["points"].mean(axis=1), chains.kept["points"].std(axis=1)
    return [fits[0], *(x for x in fits[1:] if (abs(x.q.mean - means) > 3 * sds).any())]


def _other_peaks(
    density: Density, q: Gaussian, rng: np.random.Generator, progress: Progress
) -> list[np.ndarray]:
    """Of the density, the highest first. It is blurred a little, since a funnel has no peak."""
    blur = _BLUR * rng.standard_normal(q.mean.size)

    def loss(z: np.ndarray) -> tuple[float, np.ndarray]:
        values, grads = density(q.points(np.array([z + blur, z - blur])))
        value, slope = -values.mean(), -q.whitened(grads).mean(axis=0)
        return (value, slope) if np.isfinite(value + slope @ slope) else (1e300, 0 * z)

    def stop_at_a_known_peak(z: np.ndarray) -> None:
        if any(_is_near(z - x.x) for x in peaks):
            raise StopIteration

    peaks: list[optimize.OptimizeResult] = []
    for z in [0 * blur, *map(q.standardized, _starts(density, q, rng))]:
        progress.show(f"Looking for other modes: {density.evaluations} gradients")
        for _ in range(8):  # A wide prior's draw may overflow.
            z = z if loss(z)[0] < 1e30 else z / 4
        options = {"maxiter": 100 if density.is_costly else 500}
        found = optimize.minimize(
            loss, z, jac=True, method="L-BFGS-B", callback=stop_at_a_known_peak, options=options
        )
        is_new = not any(_is_near(found.x - x.x) for x in peaks)
        if not peaks or (is_new and (found.success or found.fun < peaks[0].fun)):
            peaks.append(found)
    return [q.points(x.x) for x in sorted(peaks[1:], key=lambda x: x.fun)]


def _starts(density: Density, q: Gaussian, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """The fit's mirror image, draws from the priors, and points around the first start."""
    count = 3 if density.is_costly else 6 if q.rest.size else 24
    yield -q.mean
    yield from density.prior_draws(2 * count // 3, rng)
    yield from density.start + rng.uniform(-2, 2, (count // 3, q.mean.size))


def _is_near(z: np.ndarray) -> bool:
    return bool(z @ z < 9 + z.size / 10)
