"""What passes between the layers of a stack, and the `inner` that a wrapper is given."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial, reduce
from typing import Any

import numpy as np
import pytensor.tensor as pt

from optrules.core.arguments import Parameter
from optrules.core.definition import Configured
from optrules.core.divergence import Handed
from optrules.core.exchange import Exchange
from optrules.core.objective import Bounds
from optrules.core.ranks import Ranks
from optrules.core.rows import Rows
from optrules.core.stack import Layer, walk
from optrules.core.state import Slot, Storage
from optrules.graph import Shape, Tensor
from optrules.graph.precision import settle

Tensors = dict[Parameter, Tensor]
Condition = Tensor | None  # A boolean scalar. None is always true.


@dataclass(frozen=True)
class Setting:
    """What a layer gets from those around it.

    `tensors` is what it sees as the parameters, which for those in `rows` is only some rows.
    Its work counts only while `active`, and for a parameter only while that is also `present`.
    `bounds` has those of each wrapper outside that has any.
    """

    tensors: Tensors
    present: Mapping[Parameter, Condition]
    clock: Slot
    t: Tensor
    loss: Tensor | None
    rate_factors: Mapping[Parameter, Any]
    active: Condition = None
    rows: Mapping[Parameter, Rows] = field(default_factory=dict)
    in_bfloat16: frozenset[Parameter] = frozenset()
    bounds: tuple[Bounds, ...] = ()

    def storage(self, p: Parameter) -> Storage:
        return Storage(self.rows.get(p), p in self.in_bfloat16)


@dataclass(frozen=True)
class Outcome:
    """For each parameter: its step, and the gradient and rate that its rule used.

    `stepped` is whether that rule ran, and `present` whether the parameter took part.
    """

    steps: Tensors
    gradients: Tensors
    rates: dict[Parameter, Any]
    stepped: dict[Parameter, Condition]
    present: dict[Parameter, Condition]


def both(first: Condition, second: Condition) -> Condition:
    return second if first is None else first if second is None else first & second


def either(conditions: Sequence[Condition]) -> Condition:
    distinct = list(dict.fromkeys(conditions))
    return None if None in distinct else reduce(pt.or_, distinct)


def with_rates_scaled(base: Layer, options: dict[str, Any], factor: Any) -> dict[str, Any]:
    kinds = base.rule._definition.kinds
    rates = [name for name, kind in kinds.items() if name == "learning_rate" or kind.is_rate]
    if factor is None or options.get("learning_rate") is None:
        return options
    return options | {x: options[x] * factor for x in rates if options[x] is not None}


def zero_unless(when: Condition, value: Tensor, like: Tensor) -> Tensor:
    return value if when is None else settle(pt.switch(when, value, pt.zeros_like(like)))


class Steps(list[Tensor]):
    """The list that `inner(grads)` returns, with a step for each parameter.

    Attributes:
        gradients: For each parameter, the gradient that the innermost rule used. It has been
            through the wrappers inside, so around `accumulate` it is the mean of the micro-batches.
    """

    gradients: list[Tensor]


class Inner:
    """The rule inside a wrapper. Call it once, with the gradients."""

    def __init__(
        self, trace: Any, layers: Sequence[Layer], setting: Setting, grads: Tensors
    ) -> None:
        self._trace, self._setting, self._grads = trace, setting, grads
        self._layer, *self._inside = layers
        self._params = {setting.tensors[p]: p for p in self._layer.chosen}
        self._outcome: Outcome | None = None
        self._follows = False
        self._moves: Condition = None
        self._included: dict[Parameter, Tensor] = {}

    def __call__(
        self,
        grads: Sequence[Tensor],
        when: Condition = None,
        *,
        follow: bool = False,
        rate_factor: Tensor | list[Tensor] | None = None,
        loss: Tensor | None = None,
        rows: Mapping[Tensor, Tensor] | None = None,
        bfloat16: bool = False,
    ) -> Steps:
        """Return the rule's steps for these gradients.

        Args:
            grads: One for each of the wrapper's parameters.
            when: A scalar. On a call where it is false, the steps are zero, and the rule's state
                and the step count keep their bits.
            follow: Whether the wrapper itself does nothing on a call that the rule skips or only
                accumulates. Its state then keeps its bits, and its steps are the rule's.
            rate_factor: A scalar that multiplies the learning rate, or a list with one for each
                parameter.
            loss: A scalar that replaces the loss.
            rows: For some parameters, the indices of the only rows to step.
            bfloat16: Whether the moments inside are held as bfloat16, and rounded stochastically.
                Those are the slots of the wrapper's parameters that start from a plain number.
        """
        trace, setting, layer = self._trace, self._setting, self._layer
        if self._outcome is not None:
            raise ValueError(f"{layer.scope} must call inner only once.")
        if when is not None and getattr(when, "ndim", None) != 0:
            raise TypeError(f"when must be a symbolic scalar, not {when!r}.")
        given = trace.per_parameter(grads, layer.chosen, setting, f"{layer.scope}'s gradient")
        conditions, losses = ([] if x is None else [x] for x in (when, loss))
        by_parameter = self._rate_factors(rate_factor)
        factors = list(dict.fromkeys(x for x in by_parameter.values() if hasattr(x, "owner")))
        trace.check_rows(setting, [*given.values(), *conditions, *losses, *factors])
        setting = replace(setting, present=self._with_included(setting.present))
        for p in (p for p in given if given[p] is not self._grads[p]):
            given[p] = zero_unless(setting.present[p], given[p], given[p])
            if p in setting.rows:
                given[p] = setting.rows[p].padded(given[p])
                trace.row_mixing.note(given[p], p.label, absent=0)
        if when is not None:
            when = when if when.dtype == "bool" else pt.neq(when, 0)
            setting = replace(setting, active=both(setting.active, when))
        if bfloat16:
            setting = replace(setting, in_bfloat16=setting.in_bfloat16.union(layer.chosen))
        if loss is not None:
            setting = replace(setting, loss=loss)
        if rate_factor is not None:
            for slot in trace.store.by_scope[layer.scope]:
                slot.scales_rate = slot.param is None and slot.new is rate_factor
            earlier, times = setting.rate_factors, cache(operator.mul)
            products = {p: times(earlier.get(p, 1), x) for p, x in by_parameter.items()}
            setting = replace(setting, rate_factors={**earlier, **products})
        trace.handed.append(Handed(layer, conditions, [*given.values(), *losses], factors))
        run = partial(trace.steps_when, when)
        if rows:
            indices = {self._params[p]: x for p, x in rows.items()}
            run = partial(trace.steps_of_rows, layer.scope, indices, run)
        self._outcome = outcome = run(self._inside, setting, self._grads | given)
        self._follows = follow
        steps = Steps(outcome.steps[p] for p in layer.chosen)
        steps.gradients = [outcome.gradients[p] for p in layer.chosen]
        return steps

    @property
    def learning_rate(self) -> Any:
        """The innermost rule's learning rate at this step."""
        base = self._inside[-1]
        factors = {self._setting.rate_factors.get(p) for p in self._layer.chosen}
        if base.groups or len(factors) > 1 or any(x.numbers for x in self._inside):
            raise TypeError(
                f"{self._layer.scope} reads one learning rate, but a partition has several, and so "
                "do rates by parameter. Put it inside the groups, or use inner.learning_rate_of(p)."
            )
        if self._outcome is not None:
            return self.learning_rate_of(next(iter(self._params)))
        if not isinstance(base.rule, Configured):
            return self._known(None)
        options = with_rates_scaled(base, self._trace.options(base, self._setting), *factors)
        return self._known(options.get("learning_rate"))

    def learning_rate_of(self, p: Tensor) -> Any:
        """The rate at which `p` was stepped. Call `inner` first."""
        if self._outcome is None:
            raise ValueError(f"{self._layer.scope} must call inner before learning_rate_of.")
        return self._known(self._outcome.rates[self._params[p]])

    def _known(self, rate: Any) -> Any:
        if rate is None:
            raise TypeError(f"{self._layer.scope} needs an optrules rule that has a learning_rate.")
        return rate

    @property
    def active(self) -> Tensor:
        """A scalar that is false on calls whose work a wrapper outside will discard."""
        return np.True_ if self._setting.active is None else self._setting.active

    @property
    def loss(self) -> Tensor | None:
        """The loss if something inside needs it, or else None. Pass a new one on with `loss=`."""
        needed = any(x._definition.needs_loss for x in self._layers_inside())
        return self._setting.loss if needed else None

    @property
    def steps_rows(self) -> bool:
        """Whether something inside steps only some rows of a table."""
        return any(x._definition.tables(x._options) for x in self._layers_inside())

    def moves_only(self, when: Tensor) -> None:
        """Tell the wrappers outside that the parameters move only on calls where `when` holds."""
        self._moves = when

    def include(self, conditions: Sequence[Tensor]) -> None:
        """Have each parameter take part in calls where its scalar holds, even with no gradient.

        A wrapper that holds gradients or steps back needs this to release them. Call it before
        `inner` if the rule inside is to step those parameters too.
        """
        self._included = dict(zip(self._layer.chosen, conditions, strict=True))
        self._trace.store.moves_absent = True

    def other_rows(self, p: Tensor, indices: Sequence[Tensor]) -> list[Tensor]:
        """Indices that cover each row of `p` which has a gradient and is not among `indices`."""
        return self._trace.other_rows(self._params[p], indices)

    def parameter(self, variable: Tensor) -> Tensor | None:
        """Which of the wrapper's `params` a shared variable is. It is None if that is frozen."""
        return self._trace.seen_as(variable, self._layer, self._setting)

    def from_model(self, value: Tensor, shape: Shape) -> Tensor:
        """Take in a tensor of the user's graph, such as a layer's input, as it was built."""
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

    def _with_included(self, present: Mapping[Parameter, Condition]) -> dict[Parameter, Condition]:
        included, self._included = self._included, {}
        return {**present, **{p: either([present[p], x]) for p, x in included.items()}}

    def _rate_factors(self, given: Any) -> dict[Parameter, Any]:
        chosen = self._layer.chosen
        if not isinstance(given, list | tuple):
            return {} if given is None else dict.fromkeys(self._setting.tensors, given)
        if len(given) != len(chosen):
            raise TypeError(f"rate_factor must be a scalar, or a list of {len(chosen)}.")
        return dict(zip(chosen, given, strict=True))

    def _layers_inside(self) -> list[Configured]:
        return [x for x in walk(self._inside[0].rule) if isinstance(x, Configured)]


def run_wrapper(trace: Any, layers: Sequence[Layer], setting: Setting, grads: Tensors) -> Outcome:
    """Run the first of the layers, and through it the rest."""
    layer, definition = layers[0], layers[0].rule._definition
    options = trace.options(layer, setting)
    if definition.bounds:
        bounds = Bounds(layer.chosen, *definition.limits(options))
        setting = replace(setting, bounds=(*setting.bounds, bounds))
    inner = Inner(trace, layers, setting, grads)
    steps = definition.function(inner, *trace.together(layer, setting, grads), **options)
    if (outcome := inner._outcome) is None:
        raise ValueError(
            f"{layer.scope} must call inner(grads) to get the steps of the rule it wraps."
        )
    steps = trace.finished(layer, setting, steps)
    present = inner._with_included(outcome.present)
    ran = outcome.stepped if inner._follows else dict.fromkeys(steps, setting.active)
    for p in (p for p in steps if steps[p] is not outcome.steps[p]):
        if ran[p] is not setting.active:
            steps[p] = settle(pt.switch(ran[p], steps[p], outcome.steps[p]))
        steps[p] = zero_unless(present[p], steps[p], setting.tensors[p])
    trace.close(layer, ran, present)
    moved = {x: both(x, inner._moves) for x in set(outcome.stepped.values())}
    stepped = {p: moved[x] for p, x in outcome.stepped.items()}
    return replace(outcome, steps=outcome.steps | steps, stepped=stepped, present=present)
