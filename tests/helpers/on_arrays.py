"""NumPy arrays of any layout, and an `Optimizer` to set beside `harness.Run`."""

import numpy as np
import pytensor
from harness import Late, loss_of

import optrules


def whole(x):
    return x.copy(), lambda base: base


def shifted(x):
    """One element past a 16-byte boundary."""
    return np.zeros(x.size + 1, x.dtype), lambda base: base[1:].reshape(x.shape)


def transposed(x):
    return np.zeros(x.shape[::-1], x.dtype), lambda base: base.T


def sliced(x):
    """Every other element on each axis, backwards."""
    index = (*[slice(None, None, -2)] * x.ndim, ...)
    return np.zeros([2 * n for n in x.shape], x.dtype), lambda base: base[index]


def laid_out(values, layouts):
    arrays = []
    for i, value in enumerate(values):
        base, view = layouts[i % len(layouts)](value)
        arrays.append(view(base))
        arrays[-1][...] = value
    return arrays


class ArrayRun:
    def __init__(self, rule, *values, layouts=(whole,), names="abcdefghijklmnopqrstuvwxyz"):
        self.params = laid_out([np.asarray(x) for x in values], layouts)
        named = dict(zip(names, self.params, strict=False))
        if isinstance(rule, Late):  # It holds variables, which only shared parameters can match.
            named = [pytensor.shared(x, name, borrow=True) for name, x in named.items()]
            rule = rule.make(named)
        self.optimizer, self.layouts = optrules.Optimizer(rule, named), layouts

    def step(self, *grads, layouts=None, **options):
        pairs = zip(grads, self.params, strict=True)
        arrays = laid_out([np.asarray(g, p.dtype) for g, p in pairs], layouts or self.layouts)
        self.optimizer.step(arrays, **{"loss": loss_of(grads)} | options)
        return self.values[0] if len(self.params) == 1 else self.values

    @property
    def values(self):
        return [x.copy() for x in self.params]

    def bits(self, leaving_out=()):
        state = optrules.state_dict(self.optimizer)
        return {name: x.tobytes() for name, x in state.items() if not name.startswith(leaving_out)}
