"""What passes between the layers of a stack, and the `inner` that a wrapper is given."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

import numpy as np
import pytensor.tensor as pt

from optrules.core.arguments import Parameter
from optrules.core.definition import Configured
from optrules.core.divergence import Handed
from optrules.core.exchange import Exchange
from optrules.core.ranks import Ranks
from optrules.core.rows import Rows
from optrules.core.stack import Layer, walk
from optrules.core.state import Slot
from optrules.graph import Tensor

Tensors = dict[Parameter, Tensor]
Condition = Tensor | None  # A boolean scalar. None is always true.


@dataclass(frozen=True)
class Setting:
    """What a layer gets from those around it.

    `tensors` is what it sees as the parameters, which for those in `rows` is only some rows.
    Its work counts only while `active`.
    """

    tensors: Tensors
    clock: Slot
    t: Tensor
    loss: Tensor | None
    rate_factor: Tensor | None = None
    active: Condition = None
    rows: Mapping[Parameter, Rows] = field(default_factory=dict)


@dataclass(frozen=True)
class Outcome:
    """For each parameter: its step, whether its rule stepped at this call, and at what rate."""

    steps: Tensors
    stepped: dict[Parameter, Condition]
    rates: dict[Parameter, Any]


def both(first: Condition, second: Condition) -> Condition:
    return second if first is None else first if second is None else first & second


def either(conditions: Sequence[Condition]) -> Condition:
    distinct = list(dict.fromkeys(conditions))
    return None if None in distinct else reduce(pt.or_, distinct)


class Inner:
    """The rule inside a wrapper."""

    def __init__(
        self, trace: Any, layers: Sequence[Layer], setting: Setting, grads: Tensors
    ) -> None:
        self._trace, self._setting, self._grads = trace, setting, grads
        self._layer, *self._inside = layers
        self._params = {setting.tensors[p]: p for p in self._layer.chosen}
        self._outcome: Outcome | None = None
        self._follows = False
        self._released: Condition = None

    def __call__(
        self,
        grads: Sequence[Tensor],
        when: Condition = None,
        *,
        follow: bool = False,
        rate_factor: Tensor | None = None,
        loss: Tensor | None = None,
        rows: Mapping[Tensor, Tensor] | None = None,
    ) -> list[Tensor]:
        """Return the rule's steps for these gradients.

        On a call where the scalar `when` is false, the steps are zero, and the rule's state and
        the step count keep their bits. With `follow`, the wrapper itself does nothing on a call
        that the rule skips or only accumulates. `rate_factor` multiplies the learning rate, `loss`
        replaces the loss, and `rows` maps parameters to the indices of the only rows to step.
        """
        trace, setting, layer = self._trace, self._setting, self._layer
        if self._outcome is not None:
            raise ValueError(f"{layer.scope} must call inner only once.")
        if when is not None and getattr(when, "ndim", None) != 0:
            raise TypeError(f"when must be a symbolic scalar, not {when!r}.")
        given = trace.per_parameter(grads, layer.chosen, setting, f"{layer.scope}'s gradient")
        for p in given.keys() & setting.rows.keys():
            if given[p] is not self._grads[p]:
                given[p] = setting.rows[p].padded(given[p])
        if loss is not None:
            setting = replace(setting, loss=loss)
        if rate_factor is not None:
            for slot in trace.store.model_wide[layer.scope]:
                slot.scales_rate = slot.new is rate_factor
            earlier = 1 if setting.rate_factor is None else setting.rate_factor
            setting = replace(setting, rate_factor=earlier * rate_factor)
        run: Callable[..., Outcome] = trace.steps
        if when is not None:
            when = when if when.dtype == "bool" else pt.neq(when, 0)
            run = lambda *args: trace.steps_when(when, *args)  # noqa: E731
        conditions, losses, factors = ([x] * (x is not None) for x in (when, loss, rate_factor))
        trace.handed.append(Handed(layer, conditions, [*given.values(), *losses], factors))
        if rows:
            indices = {self._params[p]: x for p, x in rows.items()}
            self._outcome = trace.steps_of_rows(
                indices, run, self._inside, setting, self._grads | given
            )
        else:
            self._outcome = run(self._inside, setting, self._grads | given)
        self._follows = follow
        return [self._outcome.steps[p] for p in layer.chosen]

    @property
    def learning_rate(self) -> Any:
        """The innermost rule's learning rate at this step."""
        base = self._inside[-1]
        if base.groups:
            raise TypeError(
                f"{self._layer.scope} reads one learning rate, but a partition has several. "
                "Put it inside the groups, or have it use inner.learning_rate_of(p)."
            )
        if self._outcome is not None:
            return self.learning_rate_of(next(iter(self._params)))
        known = isinstance(base.rule, Configured) and self._trace.options(base, self._setting)
        return self._known(known.get("learning_rate") if known else None)

    def learning_rate_of(self, p: Tensor) -> Any:
        """The rate at which `p` was stepped. Call `inner` first."""
        if self._outcome is None:
            raise ValueError(f"{self._layer.scope} must call inner before learning_rate_of.")
        return self._known(self._outcome.rates[self._params[p]])

    def _known(self, rate: Any) -> Any:
        if rate is None:
            raise TypeError(f"{self._layer.scope} needs an optrules rule that has a learning_rate.")
        return rate

    # The rest is for the built-in wrappers.

    @property
    def _active(self) -> Condition:
        """Whether the wrappers outside let this call count."""
        return self._setting.active

    @property
    def _loss(self) -> Tensor | None:
        """The loss, if something inside needs it."""
        inside = walk(self._inside[0].rule)
        needed = any(isinstance(x, Configured) and x._definition.needs_loss for x in inside)
        return self._setting.loss if needed else None

    def _release(self, when: Tensor) -> None:
        """Tell the wrappers outside that the parameters move only on calls where `when` holds."""
        self._released = when

    def _seen_as(self, variable: Tensor) -> Tensor | None:
        """What the wrapper is given for a user's shared variable, or None if that is frozen."""
        return self._trace.seen_as(variable, self._layer, self._setting)

    def _given(self, value: Tensor, shape: tuple[int, ...]) -> Tensor:
        """Take in a tensor of the user's graph."""
        return self._trace.given(value, shape)

    def sum_over_ranks(
        self, tensors: list[Tensor], comm: Any, *, when: Condition = None, identical: bool = True
    ) -> list[Tensor]:
        """Each tensor's sum over the ranks of an mpi4py communicator. Call it at most once.

        All ranks then start from rank 0's parameters, and a stack that would set them apart is
        refused. Nothing is sent on calls where the scalar `when` is false. Pass `identical=False`
        if the ranks may take different steps between sums.
        """
        when = np.True_ if when is None else both(self._setting.active, when)
        exchange = Exchange(self._layer, Ranks(comm, identical), tensors, when)
        self._trace.exchanges.append(exchange)
        self._trace.regions.update(exchange.regions)
        return exchange.results

    def _needs_whole(self, *params: Tensor, axes: tuple[int, ...] | None = None) -> None:
        """Refuse to work on some rows alone, unless the work runs over `axes` and not over 0."""
        for p in map(self._params.__getitem__, params):
            if p in self._setting.rows and (axes is None or 0 in axes):
                raise ValueError(
                    f"{self._layer.scope} needs the whole of {p.label} at every call, but inside "
                    "sparse_rows it would get only some rows. Keep it from the table with "
                    "exclude= or partition."
                )

    @property
    def _has_tables(self) -> bool:
        """Whether something inside steps only some rows."""
        inside = (x for x in walk(self._inside[0].rule) if isinstance(x, Configured))
        return any(x._definition.tables(x._options) for x in inside)
