"""What a solver's run returns."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from optrules.minimizing.uncertainty import Uncertainty

_MOST_SHOWN = 50  # Entries. Past this, printing or pickling does not work out their errors.


@dataclass(frozen=True)
class Result:
    """How a run of `minimize` ended, or for a callback how it stands.

    Attributes:
        converged: Whether the parameters are within the tolerance of a local minimum.
        reason: "converged", "max_steps", "stalled", "flat", "unbounded", "nan", "callback" or
            "interrupted". A callback sees "running".
        loss: The loss at the parameters.
        gradient_norm: Its gradient's Euclidean norm, without the entries that press on a bound.
        steps: How many times the rule was called.
        evaluations: At how many points the loss was evaluated, with those that check the result.
        message: The reason as a sentence, with what to try.
    """

    converged: bool
    reason: str
    loss: float
    gradient_norm: float
    steps: int
    evaluations: int
    message: str

    @property
    def standard_errors(self) -> dict[str, Any]:
        """By name, each in its parameter's shape. See `notes` for those that are not finite."""
        shapes, errors = self._uncertainty.shapes, self._uncertainty.errors
        parts = np.split(errors, np.cumsum([math.prod(x) for x in shapes.values()]))
        pairs = zip(shapes.items(), parts, strict=False)
        return {name: x.reshape(shape) if shape else x.item() for (name, shape), x in pairs}

    @property
    def covariance(self) -> np.ndarray:
        """Of all the parameters' entries, in order."""
        return self._uncertainty.covariance

    @property
    def correlation(self) -> np.ndarray:
        """In the same order."""
        return self._uncertainty.correlation

    @property
    def notes(self) -> dict[str, str]:
        """Entries that are "fixed", "on a bound", "on a kink" or "not determined by the data".

        Their standard errors are 0, NaN, NaN and infinity.
        """
        pairs = zip(self._uncertainty.labels, self._uncertainty.notes, strict=True)
        return {label: note for label, note in pairs if note}

    @property
    def reduced_chi_square(self) -> float | None:
        """For least squares, the sum of squares over the degrees of freedom."""
        return self._uncertainty.reduced_chi_square

    def __str__(self) -> str:
        lines = found.table() if (found := self._if_cheap()) else []
        return "\n".join([*lines, f"{self.message} The loss is {self.loss:.6g}.".lstrip()])

    def __getstate__(self) -> dict[str, object]:
        self._if_cheap()
        return {name: x for name, x in vars(self).items() if name != "_estimate"}

    def with_uncertainty(self, estimate: Callable[[], Uncertainty], size: int = 0) -> Self:
        """`estimate` is called on first use. It is for so many entries."""
        vars(self).update(_estimate=estimate, _size=size)
        return self

    @cached_property
    def _uncertainty(self) -> Uncertainty:
        if "_estimate" not in vars(self):
            raise ValueError(
                "This result has no errors. They need a finished run, with no penalty and no "
                "constraint but bounds. For a large model, read them before you pickle it."
            )
        with np.errstate(all="ignore"):
            return vars(self)["_estimate"]()

    def _if_cheap(self) -> Uncertainty | None:
        with suppress(ValueError):
            return self._uncertainty if vars(self).get("_size", 0) <= _MOST_SHOWN else None
        return None
