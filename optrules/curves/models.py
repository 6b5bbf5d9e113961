"""A user's model on given x, as values and a Jacobian."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from importlib import import_module
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import graph_inputs, io_toposort
from pytensor.tensor.elemwise import DimShuffle, Elemwise

from optrules.curves.duals import Dual


class CurveModel:
    """`is_exact` turns false once `f` has refused derivatives, or given another curve with them."""

    def __init__(self, f: Callable[..., Any], x: object, start: np.ndarray) -> None:
        self._f, self._x, self.is_exact = f, x, True
        self._function: Callable[..., Any] = self._plain
        first = f(x, *start)
        if isinstance(first, Variable):
            params = [pt.dscalar() for _ in start]
            try:
                self._function = _interpreter(params, f(x, *params))
            except TypeError:  # It branches on a parameter.
                self.is_exact = False
            first = self._function(*start)
        if np.iscomplexobj(first):
            raise TypeError("f must return real numbers. Join the real and imaginary parts.")
        self.shape, self._last = np.shape(first), (start.tobytes(), np.array(first, "float64"))

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """It is NaN where `f` refuses the values, as `math.sqrt` does a negative one."""
        if values.tobytes() != self._last[0]:
            try:  # It keeps a copy, as `f` may reuse its own array.
                curve = np.array(self._function(*values), "float64")
            except (ValueError, ArithmeticError, AssertionError):
                curve = np.full(self.shape, np.nan)
            self._last = values.tobytes(), curve
        return self._last[1]

    def with_slopes(self, values: np.ndarray, wanted: np.ndarray) -> Dual | None:
        """It has the slopes by the parameters that are `wanted`, or is None for another curve."""
        duals = [Dual(x, {i: 1.0} if wanted[i] else {}) for i, x in enumerate(values)]
        curve = self(values)  # A solver has nearly always just asked for it.
        try:
            result = self._function(*duals)
            self.is_exact = isinstance(result, Dual) and are_close(result.value, curve)
        except Exception:  # Other code refuses a `Dual` in any way that it likes.
            self.is_exact = False
        return result if self.is_exact else None

    def is_faithful(self, values: np.ndarray) -> bool:
        """Whether a traced graph gives what a plain call does here."""
        return self._function == self._plain or are_close(self(values), self._plain(*values))

    def call_plainly(self) -> None:
        self._function, self.is_exact, self._last = self._plain, False, (b"", np.zeros(0))

    def _plain(self, *values: object) -> Any:
        result = self._f(self._x, *values)
        return _interpreter([], result)() if isinstance(result, Variable) else result


def are_close(own: np.ndarray, plain: np.ndarray) -> bool:
    if np.array_equal(own, plain):
        return True
    return np.allclose(own, plain, 1e-9, 1e-12 * np.abs(plain).max(initial=0), equal_nan=True)


def _interpreter(inputs: Sequence[Variable], output: Variable) -> Callable[..., Any]:
    """Runs a graph with NumPy's functions, so that nothing is compiled and a `Dual` can pass."""
    known: dict[Variable, Any] = {}
    for x in set(graph_inputs([output])) - set(inputs):
        if not isinstance(x, Constant | SharedVariable):
            raise ValueError(f"f uses the symbolic input {x}, which has no value.")
        value = x.data if isinstance(x, Constant) else x.get_value()
        # PyTensor narrows a number that float32 can hold, and NumPy would then compute in that.
        known[x] = value.astype("float64") if getattr(x, "dtype", "") == "float32" else value
    steps = [(_function_for(node), node) for node in io_toposort(inputs, [output])]

    def run(*args: object) -> Any:
        values = known | dict(zip(inputs, args, strict=True))
        for function, node in steps:
            values.update(zip(node.outputs, function(*map(values.get, node.inputs)), strict=True))
        return values[output]

    return run


def _function_for(node: Apply) -> Callable[..., Sequence[object]]:
    op = node.op
    if isinstance(op, DimShuffle) and op.is_left_expand_dims:
        return lambda x: [
            x if isinstance(x, Dual) else np.reshape(x, (1,) * len(op.augment) + np.shape(x))
        ]
    if isinstance(op, Elemwise) and (spec := getattr(op.scalar_op, "nfunc_spec", None)):
        module, _, name = spec[0].rpartition(".")
        function = getattr(import_module(module or "numpy"), name)
        if len(node.inputs) > spec[1]:
            return lambda *args: [reduce(function, args)]
        return lambda *args: [function(*args)]
    return partial(_performed, node)


def _performed(node: Apply, *args: object) -> list[object]:
    given = [
        np.asarray(x, v.dtype) if isinstance(v, pt.TensorVariable) else x
        for x, v in zip(args, node.inputs, strict=True)
    ]
    results: list[list[object]] = [[None] for _ in node.outputs]
    node.op.perform(node, given, results)
    return [x for (x,) in results]
