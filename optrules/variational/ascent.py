"""Fits a Gaussian to a density by natural-gradient steps, and stops by itself."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import linalg, optimize

from optrules.minimizing.convergence import Progress
from optrules.variational.density import Density
from optrules.variational.gaussian import Gaussian, NaturalStep
from optrules.variational.group_effects import groups_among, with_groups_whitened

_WIDENING_ROUNDS, _MOST_ROUNDS, _AVERAGING_ROUNDS, _REFITTING_ROUNDS = 10, 200, 20, 4
_TOLERANCE, _WIDEST, _FAR = 0.05, 1e40, 1e12


class _Trial(NamedTuple):
    elbo: float  # It is -inf if the density or a gradient is not finite at some draw.
    grads: np.ndarray
    whitened: np.ndarray


class Ascent:
    """`q` is always the fit so far, and `elbo` a rough estimate of its ELBO."""

    def __init__(
        self,
        density: Density,
        dense: np.ndarray,
        rng: np.random.Generator,
        progress: Progress,
        start: np.ndarray | None = None,
    ) -> None:
        self.q = Gaussian.around(density.start if start is None else start, dense, 0.01)
        self.converged, self.elbo = False, -np.inf
        self._density, self._rng, self._progress = density, rng, progress
        self._groups = groups_among(density, self.q.rest)
        # The noise in a promise grows with the number of unknowns.
        self._tolerance = _TOLERANCE * max(1, density.start.size / 100)

    def run(self) -> None:
        with np.errstate(all="ignore"):
            promise = self._climb()
            self._refuse_ridges()
            self._refuse_plateaus()
            if self.q.rest.size and self.q.dense.size:
                self._follow_ridge()
            if promise < 100 * self._tolerance:
                self.converged = self._average() < 20 * self._tolerance

    def _climb(self) -> float:
        """Raise the ELBO on one set of draws. Returns what the last step promised."""
        z = self.q.balanced_draws(self._rng, self._groups)
        here, length, stalls = self._widen(z, self._finite_trial(z)), 1.0, 0
        for count in range(_MOST_ROUNDS):
            here = self._regrouped(z, here) if count < 10 or count % 5 == 0 else here
            step, self.elbo = NaturalStep(self.q, z, here.whitened), here.elbo
            if step.promise < _TOLERANCE or stalls == 3:
                break
            length = min(1, 2 * length)
            while (there := self._trial(q := step.taken(length), z)).elbo <= here.elbo:
                if (length := length / 3) < 1e-6:
                    return step.promise
            stalls = stalls + 1 if there.elbo - here.elbo < self._tolerance / 5 else 0
            self.q, here = q, there
            self._refuse_improper()
        return step.promise

    def _follow_ridge(self) -> None:
        """Move the dense entries' mean by L-BFGS, and fit all else anew at each of its points.

        With many groups, the effects' spread holds their scale in place, and natural steps crawl.
        """
        z, axes = self.q.balanced_draws(self._rng, self._groups), self.q.columns
        best, at, height = self.q, np.zeros(axes.shape[1]), -np.inf

        def loss(t: np.ndarray) -> tuple[float, np.ndarray]:
            nonlocal best, at, height
            self.q = replace(best, mean=best.mean + axes @ (t - at))
            if (here := self._trial(self.q, z)).elbo == -np.inf:
                return 1e3 - height, 0 * t
            for _ in range(_REFITTING_ROUNDS):
                before, here = here.elbo, self._regrouped(z, here)
                step = NaturalStep(self.q, z, here.whitened)
                here = self._better(step.taken(1, moves_dense=False), z, here)
                if here.elbo < before + 0.1:
                    break
            if here.elbo > height:
                best, at, height = self.q, t.copy(), here.elbo
            return -here.elbo, -here.grads.mean(axis=0) @ axes

        options = {"maxfun": 30, "gtol": 0.05, "ftol": 0, "maxls": 8}
        optimize.minimize(loss, at, jac=True, method="L-BFGS-B", options=options)
        self.q, self.elbo = best, height

    def _regrouped(self, z: np.ndarray, here: _Trial) -> _Trial:
        """Fit the correlations within groups. Without them, it would shrink one effect away."""
        if not self._groups:
            return here
        return self._better(
            with_groups_whitened(self._density, self.q, self._groups, self._rng), z, here
        )

    def _better(self, q: Gaussian, z: np.ndarray, here: _Trial) -> _Trial:
        if (there := self._trial(q, z)).elbo <= here.elbo:
            return here
        self.q = q
        return there

    def _widen(self, z: np.ndarray, here: _Trial) -> _Trial:
        """Grow the fit about its start, since a narrow one pulls a hierarchy into its funnel."""
        for _ in range(_WIDENING_ROUNDS):
            q = replace(NaturalStep(self.q, z, here.whitened).taken(1), mean=self.q.mean)
            if (q.sd < 2 * self.q.sd).all() or (there := self._trial(q, z)).elbo <= here.elbo:
                break
            self.q, here = q, there
        return here

    def _average(self) -> float:
        """Take ever shorter steps on fresh draws. Returns their mean slope, as a promise."""
        slopes = []
        for count in range(2, 2 + _AVERAGING_ROUNDS):
            z = self.q.balanced_draws(self._rng, self._groups)
            if (here := self._trial(self.q, z)).elbo == -np.inf:
                continue
            step = NaturalStep(self.q, z, here.whitened)
            slopes.append(here.whitened.mean(axis=0))
            # One wild draw must not throw the fit away.
            length = min(1, (10 * self._tolerance / step.promise) ** 0.5) if step.promise else 1
            self.q = step.taken(length / count)
            if len(slopes) >= 3 and step.promise < self._tolerance / 50:
                break
        return float(np.sum(np.median(slopes, axis=0) ** 2) / 2) if slopes else np.inf

    def _finite_trial(self, z: np.ndarray) -> _Trial:
        for _ in range(30):
            if (trial := self._trial(self.q, z)).elbo > -np.inf:
                return trial
            self.q = self.q.narrowed(0.1)
        raise ValueError(
            "The log density is finite at the start, but not around it. Give initvals= that are "
            "inside the support, and not on its edge."
        )

    def _trial(self, q: Gaussian, z: np.ndarray) -> _Trial:
        values, grads = self._density(q.points(z))
        elbo, whitened = float(values.mean() + q.entropy), q.whitened(grads)
        usable = np.isfinite(elbo + np.vdot(whitened, whitened))
        self._progress.show(f"Fitting: ELBO {elbo:.6g}, {self._density.evaluations} gradients")
        return _Trial(elbo if usable else -np.inf, grads, whitened)

    def _refuse_improper(self) -> None:
        if (spread := self.q.sd + abs(self.q.mean)).max() > _WIDEST:
            self._refuse(spread > _WIDEST / 1e6)

    def _refuse_plateaus(self) -> None:
        """The fit stops on a plateau once it no longer feels the edge, so look much further out."""
        q, density = self.q, self._density
        drift = q.standardized(2 * q.mean - density.start)
        moves = np.vstack(
            [
                q.columns.T,
                -q.columns.T,
                (q.mean - density.start) / linalg.norm(drift, check_finite=False),
            ]
        )
        heights = density(q.mean + _FAR * moves)[0]
        for move in moves[heights > density.at(q.mean)[0] - 10]:
            self._refuse(abs(move) / q.sd > 0.1 * np.max(abs(move) / q.sd))

    def _refuse_ridges(self) -> None:
        """Along an endless ridge, the fit grows only until rounding hides the ridge's width."""
        dense = self.q.dense
        if dense.size > 1:
            directions, widths, _ = linalg.svd(self.q.columns[dense] / self.q.sd[dense, None])
            if widths[-1] < 1e-12:
                self._refuse(dense[abs(directions[:, -1]) > 0.01])

    def _refuse(self, entries: np.ndarray) -> None:
        names = dict.fromkeys(np.array(self._density.labels)[entries].tolist())
        raise ValueError(
            f"The posterior seems to be improper: the fit to {', '.join(names)} grows without "
            "end. Give that a proper prior, or data that bears on it."
        )
