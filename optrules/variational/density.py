"""A PyMC model as functions of one flat vector, in its unconstrained space."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from numba.core.dispatcher import Dispatcher
from numpy.typing import ArrayLike
from pytensor.compile import Function
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.type import RandomType

from optrules.defining.spelling import suggestion
from optrules.graph import Tensor

if TYPE_CHECKING:
    import pymc as pm


InitialValues = Mapping[str, ArrayLike] | Mapping[Tensor, ArrayLike]
_THREADED_SIZE, _COSTLY_SIZE = 20_000, 500_000


class Density:
    """`point` has a value for each of the model's value variables, in the vector's order."""

    def __init__(
        self,
        model: "pm.Model",
        point: dict[str, np.ndarray],
        jacobian: bool = True,
        compile_kwargs: Mapping[str, object] | None = None,
        seed: int | None = None,
    ) -> None:
        """`seed` is for deterministics that draw random numbers."""
        self.model, self.evaluations, self._seed = model, 0, seed
        self.shapes = {name: np.shape(x) for name, x in point.items()}
        self.start = np.concatenate([np.ravel(x) for x in point.values()], dtype="float64")
        self.options = dict(compile_kwargs or {})
        self._vector = pt.tensor("vector", dtype="float64", shape=self.start.shape)
        self._logp = model.logp(jacobian=jacobian)
        self._expansions: dict[tuple[str, ...], Function] = {}

    @property
    def is_random(self) -> bool:
        """As it is with minibatches."""
        return is_random([self._logp])

    @property
    def labels(self) -> list[str]:
        """The name of the variable that each entry of the vector belongs to."""
        names = {x.name: rv.name for x, rv in self.model.values_to_rvs.items()}
        return [names[x] for x, shape in self.shapes.items() for _ in range(math.prod(shape))]

    @property
    def is_transformed(self) -> np.ndarray:
        transforms = {rv.name: x for rv, x in self.model.rvs_to_transforms.items()}
        return np.array([transforms[name] is not None for name in self.labels])

    @property
    def is_costly(self) -> bool:
        """Judged by the data's size and not by a clock, so that a seed gives one result."""
        return self._data_size > _COSTLY_SIZE

    @property
    def suits_threads(self) -> bool:
        """Whether a call leaves the GIL, and for long enough to repay handing it over."""
        return self._data_size > _THREADED_SIZE and isinstance(self._compiled, partial)

    def unroll_angles(self) -> None:
        """An angle's density repeats for ever. Weigh it by a window whose turns add up to 1."""
        from pymc.logprob.transforms import CircularTransform

        for rv, transform in self.model.rvs_to_transforms.items():
            if isinstance(transform, CircularTransform):
                x = self.model.rvs_to_values[rv]
                self._logp -= (pt.softplus(2 * (x - np.pi)) + pt.softplus(-2 * (x + np.pi))).sum()

    def at(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        """The log density and its gradient."""
        self.evaluations += 1
        try:
            value, grad = self._compiled(point)
        except np.linalg.LinAlgError:
            return np.nan, point * np.nan
        return float(value), np.asarray(grad, "float64")

    def __call__(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The same at each row."""
        values, grads = np.empty(len(points)), np.empty(points.shape)
        for i, x in enumerate(np.ascontiguousarray(points)):
            values[i], grads[i] = self.at(x)
        return values, grads

    def variables(
        self, points: np.ndarray, names: Collection[str] | None = None
    ) -> dict[str, np.ndarray]:
        """At each row. Unless `names` says, they are the free variables and the deterministics."""
        names = [x.name for x in self.model.unobserved_RVs] if names is None else names
        if (key := tuple(names)) not in self._expansions:
            outputs = {x.name: x for x in self.model.unobserved_value_vars}
            self._expansions[key] = self._in_python([outputs[name] for name in names])
        function, found = self._expansions[key], {}
        for i, point in enumerate(np.ascontiguousarray(points)):
            for name, x in zip(names, function(point), strict=True):
                if i == 0:
                    found[name] = np.empty((len(points), *x.shape), x.dtype)
                found[name][i] = x
        return found

    def constrained(self, points: np.ndarray) -> np.ndarray:
        """The free variables' entries as the user wrote them, along the last axis."""
        rows = points.reshape(-1, points.shape[-1])
        values = self.variables(rows, [x.name for x in self.model.free_RVs]).values()
        return np.hstack([x.reshape(len(rows), -1) for x in values]).reshape(*points.shape[:-1], -1)

    def prior_draws(self, count: int, rng: np.random.Generator) -> list[np.ndarray]:
        """A flat prior's variable stays at its start. There are none if another cannot be drawn."""
        from pymc.initial_point import make_initial_point_fn

        drawn = {x: "prior" for x in self.model.free_RVs if "flat" not in str(x.owner.op).lower()}
        try:
            with pytensor.config.change_flags(cxx=""):
                draw = make_initial_point_fn(model=self.model, overrides=drawn)
            points = list(map(draw, rng.integers(2**30, size=count).tolist()))
        except (NotImplementedError, ValueError, np.linalg.LinAlgError):
            return []
        return [np.concatenate([np.ravel(x[name]) for name in self.shapes]) for x in points]

    def require_finite_start(self) -> None:
        """If only the gradient fails, as that of a distance does at 0, start nearby."""
        value, grad = self.at(self.start)
        nearby = np.random.default_rng(0).uniform(-0.1, 0.1, (10, self.start.size))
        for start in [self.start, *(self.start + nearby)] if np.isfinite(value) else []:
            if np.isfinite(np.hstack(self.at(start))).all():
                self.start = start
                return
        for name, values in self._data():
            if values.dtype.kind == "f" and values.size > 1 and np.isnan(values).any():
                name = name or f"an array of shape {values.shape}"
                raise ValueError(
                    f"The model's data has NaN, in {name}. Drop or fill in those rows."
                )
        terms = [*self.model.basic_RVs, *self.model.potentials]
        logps = self._in_python([self.model.logp([x]) for x in terms])(self.start)
        faulty = [x.name for x, logp in zip(terms, logps, strict=True) if not np.isfinite(logp)]
        faulty = faulty or list(dict.fromkeys(np.array(self.labels)[~np.isfinite(grad)].tolist()))
        raise ValueError(
            f"The log density or its gradient is not finite at the start, for {', '.join(faulty)}. "
            "Check the data against the distributions' support, or give other initvals=."
        )

    def _data(self) -> Iterator[tuple[str | None, np.ndarray]]:
        for x in (x for x in ancestors([self._logp]) if isinstance(x, Constant | SharedVariable)):
            values = x.data if isinstance(x, Constant) else x.get_value(borrow=True)
            if isinstance(values, np.ndarray):
                yield x.name, values

    @cached_property
    def _data_size(self) -> int:
        return sum(x.size for _, x in self._data())

    @cached_property
    def _compiled(self) -> Callable[[np.ndarray], Sequence[np.ndarray]]:
        from pymc.pytensorf import compile, rewrite_pregrad

        logp, inputs = rewrite_pregrad(self._logp), self._value_variables
        try:
            grads = pytensor.grad(logp, inputs, disconnected_inputs="ignore")
        except NotImplementedError as error:
            error.add_note("optrules follows gradients. Give that Op one, or use pm.sample.")
            raise
        outputs = self._of_vector([logp, pt.concatenate([_plain(g).ravel() for g in grads])])
        function = compile(
            [self._vector], outputs, trust_input=True, on_unused_input="ignore", **self.options
        )
        native = getattr(function.vm, "jit_fn", None)
        if not isinstance(native, Dispatcher):
            return function
        # Unlike PyTensor's function, Numba's can run in several threads. It is not yet compiled.
        native.targetoptions["nogil"] = True
        shared = [x.get_value(borrow=True) for x in function.get_shared()]
        return partial(_with_shared, native, shared)

    def _in_python(self, outputs: Sequence[Tensor]) -> Function:
        """For what is evaluated too seldom to repay compiling."""
        from pymc.pytensorf import compile

        with pytensor.config.change_flags(cxx=""):
            outputs = self._of_vector(list(map(_plain, outputs)))
            return compile(
                [self._vector], outputs, self._seed, mode="FAST_COMPILE", on_unused_input="ignore"
            )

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


def is_random(values: list[Tensor]) -> bool:
    return any(isinstance(x.type, RandomType) for x in ancestors(values))


def _with_shared(native: Dispatcher, shared: list[object], x: np.ndarray) -> Sequence[np.ndarray]:
    return native(x, *shared)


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

    if not isinstance(initvals, Mapping | None):
        raise TypeError(f"initvals must be one dict from variables to values, not {initvals!r}.")
    derived = {x.name for x in model.deterministics}  # `find_map` returns these too.
    given = {x: value for x, value in (initvals or {}).items() if x not in derived}
    names = [x.name for x in [*model.free_RVs, *model.value_vars]]
    for name in (x for x in given if isinstance(x, str) and x not in names):
        raise ValueError(f"initvals names {name!r}, which is not free. {suggestion(name, names)}")
    try:
        with pytensor.config.change_flags(cxx=""):
            return make_initial_point_fn(model=model, overrides=given)(int(rng.integers(2**30)))
    except TypeError as error:
        error.add_note("Check that each of initvals has its variable's shape.")
        raise
