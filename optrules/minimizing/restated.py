"""A loss under penalties and constraints, as one smooth function with the same minima."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pytensor.tensor as pt

from optrules.calling.rules import Rule
from optrules.minimizing.problem import Point, Problem, SharedProblem
from optrules.sgd import sgd
from optrules.stacks.stack import Layer
from optrules.wrappers.regularization import penalty


class Envelope(Problem):
    """The forward-backward envelope (Patrinos and Bemporad, 2013) near `point`.

    It is the value of the loss's linear model after one proximal gradient step. The layers'
    options are taken as they were at the last of `steps`.
    """

    def __init__(self, whole: SharedProblem, layers: list[Layer], point: Point, steps: int) -> None:
        self._whole, self.labels, self.dtype = whole, whole.labels, whole.dtype
        self.bounds, self.evaluations = whole.bounds, whole.evaluations
        self._l1, self._l2 = np.zeros_like(point.x), np.zeros_like(point.x)
        self._projections: list[Callable[[np.ndarray], np.ndarray]] = []
        for layer in reversed(layers):
            if layer.definition is penalty.definition:
                options, chosen = _options_at(whole, layer, steps), whole.entries(layer.chosen)
                self._l1[chosen] += options["l1"]
                self._l2[chosen] += options["l2"]
            elif layer.definition.projects:
                self._projections.append(_projection(whole, layer, steps))
        self._rate = 0.1 / self._curvature(self._smooth_part(point.x))

    def __call__(self, x: np.ndarray) -> Point:
        here, rate = self._smooth_part(x), self._rate
        ahead = here.x - rate * here.gradient
        end = ahead - np.clip(ahead, -rate * self._l1, rate * self._l1)
        for projection in self._projections:
            end = projection(end)
        there = self._smooth_part(end)
        # A small gradient would be lost in the difference of the two points.
        pull = np.where(end == ahead, here.gradient, (here.x - end) / rate)
        model = here.loss - rate * pull @ (here.gradient - pull / 2)
        # Where the rate is too large, the model falls below the loss.
        loss = max(model, there.loss) + self._l1 @ abs(end)
        return Point(here.x, loss, pull - here.gradient + there.gradient, for_user=there.for_user)

    def loss_at(self, x: np.ndarray) -> float:
        return self(x).loss

    def show(self, x: np.ndarray) -> None:
        self._whole.show(x)

    def _smooth_part(self, x: np.ndarray) -> Point:
        before = self._whole.evaluations
        point = self._whole(x)
        self.evaluations += self._whole.evaluations - before
        pull = self._l2 * point.x
        return Point(
            point.x, point.loss + pull @ point.x / 2, point.gradient + pull, for_user=point
        )

    def _curvature(self, point: Point) -> float:
        """The loss's largest, by the power method, or that which a constraint may add."""
        size = float(np.linalg.norm(point.x)) or 1.0
        largest = np.linalg.norm(abs(point.gradient) + self._l1) / size
        v = np.random.default_rng(0).standard_normal(len(point.x))
        for _ in range(5):
            shift = self.eps ** (1 / 3) * size * v / np.linalg.norm(v)
            there = self._smooth_part(np.clip(point.x + shift, *self.bounds))
            v = there.gradient - point.gradient
            if not (there.is_finite and v.any()):
                break
            largest = max(largest, np.linalg.norm(v) / np.linalg.norm(there.x - point.x))
        return float(largest) or 1.0


def _options_at(whole: SharedProblem, layer: Layer, steps: int) -> dict[str, Any]:
    options = dict(layer.options)
    for name, value in options.items():
        if layer.definition.kinds[name].numeric and value is not None:
            value = value(pt.constant(steps - 1, dtype="int64")) if callable(value) else value
            is_symbolic = isinstance(value, pt.TensorVariable)
            options[name] = float(whole.compiled([value])()[0]) if is_symbolic else value
    return options


def _projection(
    whole: SharedProblem, layer: Layer, steps: int
) -> Callable[[np.ndarray], np.ndarray]:
    """The constraint alone is what it does to a step of zero."""
    variables, chosen = [p.variable for p in layer.chosen], whole.entries(layer.chosen)
    options = _options_at(whole, layer, steps)
    options.pop("exclude", None)
    if options.get("only") is not None:
        options["only"] = tuple(variables)
    rule: Rule[...] = Rule(layer.definition, options, sgd)
    updates = rule([pt.zeros_like(x) for x in variables], variables, fused=False)
    function = whole.compiled([pt.concatenate([updates[x].ravel() for x in variables])])

    def projected(x: np.ndarray) -> np.ndarray:
        whole.show(x)
        x = x.copy()
        (new,) = function()
        x[chosen] = np.where(new == whole.current()[chosen], x[chosen], new)
        return x

    return projected
