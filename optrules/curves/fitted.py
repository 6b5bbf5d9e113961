"""What `curve_fit` returns."""

import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from scipy import special

from optrules.curves.curve_problem import CurveProblem, Observations
from optrules.curves.given import as_x
from optrules.curves.models import CurveModel
from optrules.minimizing.result import Result

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Prediction(NamedTuple):
    """The curve, and the two edges of its confidence band."""

    y: np.ndarray
    low: np.ndarray
    high: np.ndarray


@dataclass(frozen=True, eq=False)
class CurveFit(Result):
    """A `Result` that also unpacks as `values, covariance`. Its `loss` is χ².

    Attributes:
        values: The parameters, in the order that `f` takes them.
        params: The same, by name.
        exact_derivatives: False if `f` had to be differenced.
    """

    values: np.ndarray
    params: dict[str, float]
    exact_derivatives: bool

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter((self.values.copy(), self.covariance.copy()))

    def __getitem__(self, index: int) -> np.ndarray:
        return tuple(self)[index]

    def __str__(self) -> str:
        return super().__str__() + " Its derivatives are differences." * (
            not self.exact_derivatives
        )

    def __getstate__(self) -> dict[str, object]:
        state = super().__getstate__()
        try:
            pickle.dumps(state.get("_f"))
        except (pickle.PicklingError, AttributeError, TypeError):
            del state["_f"]
        return state

    def attached(
        self,
        f: Callable[..., Any],
        data: Observations,
        bounds: tuple[np.ndarray, np.ndarray],
        curve: np.ndarray,
    ) -> Self:
        vars(self).update(_f=f, _data=data, _bounds=bounds, _curve=curve)
        return self

    def predict(self, x: object, level: float = 0.95) -> Prediction:
        """The curve at x, with the band that holds the true curve at each point with this chance.

        The band comes from the curve's slopes. It is infinite where the curve depends on a
        parameter that the data do not determine.
        """
        if not 0 < level < 1:
            raise ValueError(f"level must be between 0 and 1, not {level}.")
        with np.errstate(all="ignore"):
            self._require_same_curve()
            problem = self._problem(x := as_x(x, vars(self)["_f"], self.values))
            problem.differences.keep(self._steps_and_rounding[0])
            curve, jacobian = problem.slopes(self.values)
            width = self._uncertainty.along(jacobian)
        width *= special.stdtrit(self._uncertainty.freedom, (1 + level) / 2)
        shape = problem.model.shape or np.shape(x)
        return Prediction(*(y.reshape(shape) for y in (curve, curve - width, curve + width)))

    def plot(self, level: float = 0.95) -> "Figure":
        """A pyplot figure of the data, the curve, its band and the residuals."""
        from matplotlib import pyplot

        data: Observations = vars(self)["_data"]
        x, y, sigma = data.x, data.y, data.sigma
        if not isinstance(x, np.ndarray) or x.ndim != 1 or x.shape != y.shape:
            raise ValueError("plot needs x and y to be vectors of one length. Use predict.")
        errors = np.linalg.norm(sigma, axis=1) if sigma is not None and sigma.ndim == 2 else sigma
        fitted: np.ndarray = vars(self)["_curve"]
        grid = np.linspace(x.min(), x.max(), 400) if self._is_pointwise(x, fitted) else x
        order = np.argsort(grid)
        figure, (above, below) = pyplot.subplots(
            2, sharex=True, height_ratios=[3, 1], layout="constrained"
        )
        grid, curve, *edges = (each[order] for each in (grid, *self.predict(grid, level)))
        above.errorbar(x, y, errors, fmt="k.", label="data")
        above.plot(grid, curve, label="fit")
        above.fill_between(grid, *edges, alpha=0.3, label=f"{level:.0%} confidence band")
        above.legend()
        below.errorbar(x, y - fitted, errors, fmt="k.")
        below.axhline(0)
        below.set(ylabel="residual")
        return figure

    def _is_pointwise(self, x: np.ndarray, fitted: np.ndarray) -> bool:
        """It is not for a convolution, which on another grid is another curve."""
        wanted = np.broadcast_to(fitted, x.shape)[::2]
        try:
            return np.allclose(self.predict(x[::2]).y, wanted, 0, 1e-3 * np.ptp(fitted))
        except (ValueError, IndexError):
            return False

    def _problem(self, x: Any) -> CurveProblem:
        model = CurveModel(vars(self)["_f"], x, self.values)
        if not self.exact_derivatives or not model.is_faithful(self.values):
            model.call_plainly()
        data = Observations(x, np.zeros(model.shape or np.shape(x)), None)
        problem = CurveProblem(model, data, "linear", 1)
        problem.bounds = vars(self)["_bounds"]
        return problem

    @cached_property
    def _steps_and_rounding(self) -> tuple[dict[int, float], float]:
        """Those of differences on the data's x, since a few new points cannot show any noise."""
        if self.exact_derivatives:
            return {}, 0.0
        problem = self._problem(vars(self)["_data"].x)
        curve, _ = problem.slopes(self.values)
        return problem.differences.steps, problem.differences.rounding(curve)

    def _require_same_curve(self) -> None:
        if "_f" not in vars(self):
            raise ValueError(
                "This copy has no f, since a lambda or local function cannot be pickled."
            )
        now = CurveModel(vars(self)["_f"], vars(self)["_data"].x, self.values)(self.values)
        allowed = 1e-9 * np.linalg.norm(now) + 10 * self._steps_and_rounding[1]
        if np.linalg.norm(now - vars(self)["_curve"]) > allowed:
            raise ValueError("f no longer gives the curve that was fitted. Has a global changed?")
