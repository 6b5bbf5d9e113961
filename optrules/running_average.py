"""Updates for a statistic that is not trained by gradient."""

from collections import OrderedDict
from typing import Any, get_args

import numpy as np
import pytensor.tensor as pt

from optrules.calling.updates import Updates
from optrules.defining.kinds import Fraction, NumericValue, PositiveCount
from optrules.defining.schedule import value_of
from optrules.graph import Scalar, Tensor
from optrules.graph.checks import shape_checks
from optrules.graph.precision import as_given, as_update, wide_literals
from optrules.records.record import Record, shared_entries
from optrules.stacks.parameters import labelled, shared_parameters
from optrules.state.access import State, count_to
from optrules.state.slots import conformed
from optrules.state.store import Store


def running_average(
    variable: Tensor,
    value: Any,
    decay: NumericValue | None = None,
    when: Any = None,
    every: NumericValue = 1,
) -> Updates:
    """Updates that make the shared `variable` an average of `value`, such as batch norm's mean.

    It is the mean of all values so far or, with `decay`, variable ← decay·variable +
    (1 - decay)·value. Only calls where the scalar `when` holds count, and the variable is brought
    up to date once in `every` of those.
    """
    (p,) = shared_parameters(labelled([variable]))
    value = pt.as_tensor_variable(value)
    if when is not None:
        when = as_given(pt.neq(np.array(when) if isinstance(when, bool) else when, 0))
    if when is not None and when.ndim:
        raise TypeError(f"running_average's when must be a scalar, but has type {when.type}.")
    what = f"The value for {p.label}"
    if value.ndim != variable.ndim:
        raise ValueError(f"{what} has shape {value.type.shape}, but must have shape {p.shape}.")

    store = Store(None)
    state = State(store, f"running_average({p.label})")
    with wide_literals():
        store.checked = shape_checks([(variable, p.shape, p.label), (value, p.shape, what)])
        old = as_given(store.checked(variable, p.shape))
        value = as_given(store.checked(conformed(as_given(value), old, what), p.shape))
        state.declare(t=np.array(0, "int64"))
        kept = None if decay is None else _number(decay, Fraction, "decay", state.t)
        period = _number(every, PositiveCount, "every", state.t)
        state.t = state.t + 1
        weight = 1 / state.t if kept is None else 1 - kept

        def moved(average: Tensor) -> Tensor:
            return pt.switch(pt.lt(weight, 1), average + weight * (value - average), value)

        if period == 1:
            new = moved(old)
        else:
            count, last = count_to(period, state)
            state.declare(pending=np.zeros(p.shape, variable.dtype))
            state.pending = moved(pt.switch(count > 1, state.pending, old))
            new = pt.switch(last, state.pending, old)
        new = conformed(new if when is None else pt.switch(when, new, old), old, what)
        for slot in store.slots.values():
            slot.close(when, state.t)
    clock = store.cells[0].region.variable
    Record(shared_entries([p], store), "running_average", "running_average").attach(clock)
    writes = [(variable, new), *((x.region.variable, x.new) for x in store.cells)]
    return OrderedDict((target, as_update(target, x)) for target, x in writes)


def _number(given: NumericValue, annotation: object, name: str, taken: Tensor) -> Scalar:
    kind, where = get_args(annotation)[1], f"running_average's {name}"
    value = kind.clean(given, where)
    return value_of(value, taken, kind, where) if callable(value) else value
