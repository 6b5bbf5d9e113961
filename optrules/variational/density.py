"""A PyMC model as functions of one flat vector, in its unconstrained space."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pytensor.compile import Function
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.type import RandomType

from optrules.graph import Tensor

if TYPE_CHECKING:
    import pymc as pm


InitialValues = Mapping[str, ArrayLike] | Mapping[Tensor, ArrayLike]


class Density:
    """`point` has a value for each of the model's value variables, in the vector's order."""

    def __init__(
        self,
        model: "pm.Model",
        point: dict[str, np.ndarray],
        jacobian: bool = True,
        compile_kwargs: Mapping[str, object] | None = None,
    ) -> None:
        self.model, self.evaluations = model, 0
        self.shapes = {name: np.shape(x) for name, x in point.items()}
        self.start = np.concatenate([np.ravel(x) for x in point.values()], dtype="float64")
        self.options = dict(compile_kwargs or {})
        self._vector = pt.tensor("vector", dtype="float64", shape=self.start.shape)
        self._logp = model.logp(jacobian=jacobian)

    @property
    def is_random(self) -> bool:
        """As it is with minibatches."""
        return any(isinstance(x.type, RandomType) for x in ancestors([self._logp]))

    @property
    def labels(self) -> list[str]:
        """The name of the variable that each entry of the vector belongs to."""
        names = {x.name: rv.name for x, rv in self.model.values_to_rvs.items()}
        return [names[x] for x, shape in self.shapes.items() for _ in range(math.prod(shape))]

    def __call__(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log density and its gradient at each row."""
        values, grads = np.empty(len(points)), np.empty(points.shape)
        for i, x in enumerate(np.ascontiguousarray(points)):
            try:
                values[i], grads[i] = self._compiled(x)
            except np.linalg.LinAlgError:
                values[i] = grads[i] = np.nan
        self.evaluations += len(points)
        return values, grads

    def variables(self, points: np.ndarray, transformed: bool = False) -> dict[str, np.ndarray]:
        """The free variables and deterministics at each row, as the user wrote them."""
        from pymc.util import is_transformed_name

        names, function = self._expansion
        columns = zip(*map(function, np.ascontiguousarray(points)), strict=True)
        pairs = zip(names, columns, strict=True)
        return {
            name: np.array(x) for name, x in pairs if transformed or not is_transformed_name(name)
        }

    def require_finite_start(self) -> None:
        value, grad = self(self.start[None])
        if np.isfinite(value).all() and np.isfinite(grad).all():
            return
        data = [x for x in ancestors([self._logp]) if isinstance(x, Constant | SharedVariable)]
        for x in (x for x in data if "float" in getattr(x, "dtype", "")):
            values = x.data if isinstance(x, Constant) else x.get_value(borrow=True)
            if isinstance(values, np.ndarray) and values.size > 1 and np.isnan(values).any():
                name = x.name or f"an array of shape {values.shape}"
                raise ValueError(
                    f"The model's data has NaN, in {name}. Drop or fill in those rows."
                )
        terms = [*self.model.basic_RVs, *self.model.potentials]
        logps = self._in_python([self.model.logp([x]) for x in terms])(self.start)
        faulty = [x.name for x, logp in zip(terms, logps, strict=True) if not np.isfinite(logp)]
        faulty = faulty or list(
            dict.fromkeys(np.array(self.labels)[~np.isfinite(grad[0])].tolist())
        )
        raise ValueError(
            f"The log density or its gradient is not finite at the start, for {', '.join(faulty)}. "
            "Check the data against the distributions' support, or give other initvals=."
        )

    @cached_property
    def _compiled(self) -> Function:
        from pymc.pytensorf import compile, rewrite_pregrad

        logp, inputs = rewrite_pregrad(self._logp), self._value_variables
        grads = pytensor.grad(logp, inputs, disconnected_inputs="ignore")
        outputs = self._of_vector([logp, pt.concatenate([_plain(g).ravel() for g in grads])])
        return compile(
            [self._vector], outputs, trust_input=True, on_unused_input="ignore", **self.options
        )

    @cached_property
    def _expansion(self) -> tuple[list[str], Function]:
        outputs = self.model.unobserved_value_vars
        return [x.name for x in outputs], self._in_python(outputs)

    def _in_python(self, outputs: Sequence[Tensor]) -> Function:
        """For what is evaluated too seldom to repay compiling."""
        from pymc.pytensorf import compile

        with pytensor.config.change_flags(cxx=""):
            outputs = self._of_vector(list(map(_plain, outputs)))
            return compile([self._vector], outputs, mode="FAST_COMPILE", on_unused_input="ignore")

    @property
    def _value_variables(self) -> list[Tensor]:
        by_name = {x.name: x for x in self.model.value_vars}
        return [by_name[name] for name in self.shapes]

    def _of_vector(self, outputs: list[Tensor]) -> list[Tensor]:
        parts, end = {}, 0
        for x, shape in zip(self._value_variables, self.shapes.values(), strict=True):
            start, end = end, end + math.prod(shape)
            part = self._vector[start:end].reshape(shape) if shape else self._vector[start]
            parts[x] = x.type.filter_variable(part.astype(x.dtype))
        return [
            parts.get(x, y)
            for x, y in zip(outputs, graph_replace(outputs, parts, strict=False), strict=True)
        ]


def _plain(x: Any) -> Tensor:
    """A tensor, from one with named dimensions too."""
    return x if isinstance(x, pt.TensorVariable) else x.values


def continuous_model(model: "pm.Model | None", caller: str) -> "pm.Model":
    import pymc as pm

    model = pm.modelcontext(model)
    if not model.free_RVs:
        raise ValueError(f"{caller} needs a model with at least one free variable.")
    if names := [x.name for x in model.discrete_value_vars]:
        raise ValueError(
            f"{caller} follows gradients, but these variables are discrete: {', '.join(names)}. "
            "Marginalize them, or use pm.sample."
        )
    return model


def first_point(
    model: "pm.Model", initvals: InitialValues | None, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    from pymc.initial_point import make_initial_point_fn

    with pytensor.config.change_flags(cxx=""):
        return make_initial_point_fn(model=model, overrides=initvals)(int(rng.integers(2**30)))
