"""The `state` object that rules and wrappers read and assign."""

from collections.abc import Mapping

import numpy as np
import pytensor.tensor as pt

from optrules.graph import Scalar, Shape, Tensor
from optrules.plan.dataflow import DTYPES
from optrules.stacks.parameters import Parameter
from optrules.state.roles import Average, Metric, SlotRole
from optrules.state.slots import Slot, Storage, Value
from optrules.state.store import Store


class State:
    """Named values that last from one step to the next.

    Reading `state.m` gives the slot's latest value, and assigning to it sets the next. A slot
    starts as zeros like the parameter unless `declare` says otherwise.

    In a rule, `state["model"]` holds float64 scalars for the whole model, and `state[t]` those that
    go with the parameter's step count. In a wrapper, `state` itself is for the whole model, and
    `state[p]` is the state of parameter `p`.
    """

    _store: Store
    _scope: str
    _param: Parameter | None
    _storage: Storage
    _others: Mapping[Tensor | str, "State"]
    _blank: np.ndarray
    _redeclares: bool

    def __init__(
        self,
        store: Store,
        scope: str,
        param: Parameter | None = None,
        storage: Storage | None = None,
        *,
        others: Mapping[Tensor | str, "State"] | None = None,
        blank: np.ndarray | None = None,
        redeclares: bool = False,
    ) -> None:
        if blank is None:
            dtype, shape = ("float64", ()) if param is None else (param.variable.dtype, param.shape)
            blank = np.broadcast_to(np.zeros((), dtype), shape)
        vars(self).update(_store=store, _scope=scope, _param=param, _storage=storage or Storage())
        vars(self).update(_others=others or {}, _blank=blank, _redeclares=redeclares)

    def declare(self, **starts: Value | SlotRole) -> None:
        """Set slots' first values, before they are used.

        A number fills the usual shape, and an array keeps its own shape and dtype. A `Metric` or
        an `Average` also gives the slot that role.
        """
        for name, start in starts.items():
            role = start if isinstance(start, SlotRole) else None
            if isinstance(role, Average) and self._param is None:
                raise TypeError(f"state.{name} of {self._scope} must be one parameter's Average.")
            if role is not None:
                start = role.start if isinstance(role, Metric) else 0
            if (f"{self._scope}.{name}", self._param) in self._store.slots:
                if self._redeclares:
                    continue
                raise ValueError(f"Declare state.{name} of {self._scope} once, before it is used.")
            if not isinstance(start, np.ndarray | np.generic | float | int):
                raise TypeError(
                    f"state.{name} of {self._scope} must start as a number or a NumPy array, "
                    f"not {start!r}. To start from a tensor, switch on t."
                )
            if isinstance(start, np.ndarray) and start.dtype.name not in DTYPES:
                raise TypeError(
                    f"state.{name} of {self._scope} cannot be {start.dtype}. "
                    f"Use one of: {', '.join(DTYPES)}."
                )
            self._slot(name, start, exact=role is not None).role = role

    @property
    def shape_of_parameter(self) -> Shape:
        """For declaring slots. Under `sparse_rows` it is the table's, where `p` is only rows."""
        return self._blank.shape

    @property
    def own_t(self) -> Tensor:
        """This step's number, from 1, among those in which the parameter has had a gradient.

        It is what a rule gets as `t`. A wrapper or a joint rule gets the model's count there.
        """
        if self._param is None:
            raise TypeError(f"In {self._scope}, own_t is one parameter's: write state[p].own_t.")
        return self._store.own_t[self._param]

    def __getattr__(self, name: str) -> Tensor:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._slot(name).new

    def __setattr__(self, name: str, value: Value) -> None:
        self._slot(name).assign(value)

    def __getitem__(self, key: Tensor | str) -> "State":
        if key not in self._others:
            wanted = "one of its params" if self._param is None else '"model" or t'
            raise ValueError(f"state[...] in {self._scope} needs {wanted}, not {key!r}.")
        return self._others[key]

    def _slot(self, name: str, start: object = 0, exact: bool = False) -> Slot:
        name, param = f"{self._scope}.{name}", self._param
        if (name, param) in self._store.slots:
            return self._store.slots[name, param]
        exact = exact or isinstance(start, np.ndarray)
        if not isinstance(start, np.ndarray):
            start = np.broadcast_to(np.array(start, self._blank.dtype), self._blank.shape)
        storage = Storage(self._storage.rows) if exact else self._storage
        return self._store.add(name, param, start, storage)


def count_to(every: Scalar, state: State) -> tuple[Tensor, Tensor]:
    """This call's place in its cycle, from 1, and whether it ends the cycle."""
    state.declare(count=np.array(0, "int64"))
    count = state.count + 1
    last = count >= every
    state.count = pt.switch(last, 0, count)
    return count, last
