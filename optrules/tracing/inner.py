"""Runs a wrapper, and gives it its `inner`."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
import pytensor.tensor as pt

from optrules.defining.definition import OptionValues
from optrules.graph import Scalar, Shape, Tensor
from optrules.graph.precision import as_given, settle
from optrules.ranks.agreement import Ranks
from optrules.ranks.exchange import Exchange
from optrules.rows.indexing import Rows
from optrules.stacks.parameters import Parameter
from optrules.stacks.stack import Layer, own_layers
from optrules.state.bfloat16_codec import BFLOAT16
from optrules.state.codecs import Codec
from optrules.tracing.context import (
    Condition,
    Context,
    Handover,
    Outcome,
    Tensors,
    both,
    either,
    zero_unless,
)
from optrules.tracing.objective import Bounds

if TYPE_CHECKING:
    from mpi4py.MPI import Comm

    from optrules.tracing.tracer import Tracer

# Stands for a boolean tensor: NumPy's scalar has the same operators.
_ALWAYS: Any = np.True_


def with_rates_scaled(base: Layer, options: OptionValues, factor: Scalar | None) -> OptionValues:
    kinds = base.definition.kinds
    rates = [name for name, kind in kinds.items() if name == "learning_rate" or kind.is_rate]
    if factor is None or options.get("learning_rate") is None:
        return options
    return options | {x: options[x] * factor for x in rates if options[x] is not None}


class Steps(list[Tensor]):
    """The list that `inner(grads)` returns, with a step for each parameter.

    Attributes:
        gradients: For each parameter, the gradient that the innermost rule used. It has been
            through the wrappers inside, so around `accumulate` it is the mean of the micro-batches.
    """

    gradients: list[Tensor]


@dataclass
class _Requests:
    """What a wrapper has asked of its `inner`, and what came of it."""

    outcome: Outcome | None = None
    follows: bool = False
    moves: Condition = None
    included: dict[Parameter, Tensor] = field(default_factory=dict)

    def with_included(self, present: Mapping[Parameter, Condition]) -> dict[Parameter, Condition]:
        included, self.included = self.included, {}
        return {**present, **{p: either([present[p], x]) for p, x in included.items()}}


class Inner:
    """The rule inside a wrapper. Call it once, with the gradients."""

    def __init__(
        self,
        tracer: "Tracer",
        layers: Sequence[Layer],
        context: Context,
        grads: Tensors,
        requests: _Requests,
    ) -> None:
        self._tracer, self._context, self._grads, self._requests = tracer, context, grads, requests
        self._layer, *self._inside = layers
        self._params = {context.tensors[p]: p for p in self._layer.chosen}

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
        codec: Codec | None = None,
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
            bfloat16: Short for `codec=Bfloat16()`.
            codec: How the moments inside are stored. Those are the slots of the wrapper's
                parameters that start from a plain number.
        """
        tracer, context, layer = self._tracer, self._context, self._layer
        if self._requests.outcome is not None:
            raise ValueError(f"{layer.scope} must call inner only once.")
        if when is not None and getattr(when, "ndim", None) != 0:
            raise TypeError(f"when must be a symbolic scalar, not {when!r}.")
        given = tracer.per_parameter(grads, layer.chosen, context, f"{layer.scope}'s gradient")
        conditions, losses = ([] if x is None else [x] for x in (when, loss))
        by_parameter = self._rate_factors(rate_factor)
        factors = list(dict.fromkeys(x for x in by_parameter.values() if hasattr(x, "owner")))
        if context.rows:
            tracer.rows.check([*given.values(), *conditions, *losses, *factors])
        context = replace(context, present=self._requests.with_included(context.present))
        for p in (p for p in given if given[p] is not self._grads[p]):
            given[p] = zero_unless(context.present[p], given[p], given[p])
            if p in context.rows:
                given[p] = tracer.rows.padded(p, context.rows[p], given[p])
        if when is not None:
            when = when if when.dtype == "bool" else pt.neq(when, 0)
            context = replace(context, active=both(context.active, when))
        if codec := BFLOAT16 if bfloat16 else codec:
            context = replace(
                context, codecs={**context.codecs, **dict.fromkeys(layer.chosen, codec)}
            )
        if loss is not None:
            context = replace(context, loss=loss)
        if rate_factor is not None:
            for slot in tracer.store.by_scope[layer.scope]:
                slot.scales_rate = slot.param is None and slot.new is rate_factor
            earlier, times = context.rate_factors, cache(operator.mul)
            products = {p: times(earlier.get(p, 1), x) for p, x in by_parameter.items()}
            context = replace(context, rate_factors={**earlier, **products})
        tracer.traced.handovers.append(
            Handover(layer, conditions, [*given.values(), *losses], factors)
        )
        chosen_rows = {
            self._params[p]: Rows(as_given(x), self._params[p].shape[0])
            for p, x in (rows or {}).items()
        }
        outcome = self._run(when, context, self._grads | given, chosen_rows)
        self._requests.outcome, self._requests.follows = outcome, follow
        steps = Steps(outcome.steps[p] for p in layer.chosen)
        steps.gradients = [outcome.gradients[p] for p in layer.chosen]
        return steps

    @property
    def learning_rate(self) -> Scalar:
        """The innermost rule's learning rate at this step."""
        base = self._inside[-1]
        factors = {self._context.rate_factors.get(p) for p in self._layer.chosen}
        if base.groups or len(factors) > 1 or any(x.numbers for x in self._inside):
            raise TypeError(
                f"{self._layer.scope} reads one learning rate, but a partition has several, and so "
                "do rates by parameter. Put it inside the groups, or use inner.learning_rate_of(p)."
            )
        if self._requests.outcome is not None:
            return self.learning_rate_of(next(iter(self._params)))
        options = with_rates_scaled(base, self._tracer.options(base, self._context), *factors)
        return self._known(options.get("learning_rate"))

    def learning_rate_of(self, p: Tensor) -> Scalar:
        """The rate at which `p` was stepped. Call `inner` first."""
        if self._requests.outcome is None:
            raise ValueError(f"{self._layer.scope} must call inner before learning_rate_of.")
        return self._known(self._requests.outcome.rates[self._params[p]])

    def _known(self, rate: Scalar | None) -> Scalar:
        if rate is None:
            raise TypeError(f"{self._layer.scope} needs an optrules rule that has a learning_rate.")
        return rate

    @property
    def active(self) -> Tensor:
        """A scalar that is false on calls whose work a wrapper outside will discard."""
        return _ALWAYS if self._context.active is None else self._context.active

    @property
    def loss(self) -> Tensor | None:
        """The loss if something inside needs it, or else None. Pass a new one on with `loss=`."""
        needed = any(x.definition.needs_loss for x in own_layers(self._inside[0].rule))
        return self._context.loss if needed else None

    @property
    def steps_rows(self) -> bool:
        """Whether something inside steps only some rows of a table."""
        return any(x.definition.tables(x.options) for x in own_layers(self._inside[0].rule))

    def moves_only(self, when: Tensor) -> None:
        """Tell the wrappers outside that the parameters move only on calls where `when` holds."""
        self._requests.moves = when

    def include(self, conditions: Sequence[Tensor]) -> None:
        """Have each parameter take part in calls where its scalar holds, even with no gradient.

        A wrapper that holds gradients or steps back needs this to release them. Call it before
        `inner` if the rule inside is to step those parameters too.
        """
        self._requests.included = dict(zip(self._layer.chosen, conditions, strict=True))
        self._tracer.store.moves_absent = True

    def other_rows(self, p: Tensor, indices: Sequence[Tensor]) -> list[Tensor]:
        """Indices that cover each row of `p` which has a gradient and is not among `indices`."""
        own = self._params[p]
        return self._tracer.rows.others(own, self._tracer.arguments.grads[own.position], indices)

    def parameter(self, variable: Tensor) -> Tensor | None:
        """Which of the wrapper's `params` a shared variable is. It is None if that is frozen."""
        return self._tracer.seen_as(variable, self._layer, self._context)

    def from_model(self, value: Tensor, shape: Shape) -> Tensor:
        """Take in a tensor of the user's graph, such as a layer's input, as it was built."""
        return self._tracer.given(value, shape)

    def sum_over_ranks(
        self, tensors: list[Tensor], comm: "Comm", *, when: Condition = None, identical: bool = True
    ) -> list[Tensor]:
        """Each tensor's sum over the ranks of an mpi4py communicator. Call it at most once.

        All ranks then start from rank 0's parameters, and a stack that would set them apart is
        refused. Nothing is sent on calls where the scalar `when` is false. Pass `identical=False`
        if the ranks may take different steps between sums.
        """
        sends = None if when is None else both(self._context.active, when)
        ranks = Ranks(comm, identical)
        exchange = Exchange(self._layer, ranks, tensors, _ALWAYS if sends is None else sends)
        self._tracer.traced.passes.append(exchange)
        self._tracer.regions.update(exchange.regions)
        return exchange.results

    def _run(
        self, when: Condition, context: Context, grads: Tensors, rows: dict[Parameter, Rows]
    ) -> Outcome:
        """Run the layers inside, on only these rows of some parameters and of their state."""
        tracer, tables, tensors = self._tracer, context.tensors, dict(context.tensors)
        for p, chosen in rows.items():
            tensors[p], grads[p] = tracer.rows.narrowed(p, chosen, tables[p], grads[p])
            tracer.traced.parts.append((f"{self._layer.scope}'s lookup of rows", tensors[p]))
        inside = replace(context, tensors=tensors, rows={**context.rows, **rows})
        outcome = tracer.steps(self._inside, inside, grads)
        steps = {p: zero_unless(when, outcome.steps[p], x) for p, x in tensors.items()}
        for p, chosen in rows.items():
            ends = tensors[p] + steps[p], outcome.gradients[p]
            steps[p], outcome.gradients[p] = tracer.rows.widened(chosen, tables[p], *ends)
        return replace(outcome, steps=steps)

    def _rate_factors(self, given: Tensor | list[Tensor] | None) -> Tensors:
        chosen = self._layer.chosen
        if not isinstance(given, list | tuple):
            return {} if given is None else dict.fromkeys(self._context.tensors, given)
        if len(given) != len(chosen):
            raise TypeError(f"rate_factor must be a scalar, or a list of {len(chosen)}.")
        return dict(zip(chosen, given, strict=True))


def run_wrapper(
    tracer: "Tracer", layers: Sequence[Layer], context: Context, grads: Tensors
) -> Outcome:
    """Run the first of the layers, and through it the rest."""
    layer, definition = layers[0], layers[0].definition
    options = tracer.options(layer, context)
    if definition.bounds:
        bounds = Bounds(layer.chosen, *definition.limits(options))
        context = replace(context, bounds=(*context.bounds, bounds))
    inner = Inner(tracer, layers, context, grads, requests := _Requests())
    steps = definition.function(inner, *tracer.together(layer, context, grads), **options)
    if (outcome := requests.outcome) is None:
        raise ValueError(
            f"{layer.scope} must call inner(grads) to get the steps of the rule it wraps."
        )
    steps = tracer.finished(layer, context, steps)
    present = requests.with_included(outcome.present)
    ran = outcome.stepped if requests.follows else dict.fromkeys(steps, context.active)
    for p in (p for p in steps if steps[p] is not outcome.steps[p]):
        if ran[p] is not context.active:
            steps[p] = settle(pt.switch(ran[p], steps[p], outcome.steps[p]))
        steps[p] = zero_unless(present[p], steps[p], context.tensors[p])
    tracer.close(layer, ran, present)
    moved = {x: both(x, requests.moves) for x in set(outcome.stepped.values())}
    stepped = {p: moved[x] for p, x in outcome.stepped.items()}
    return replace(outcome, steps=outcome.steps | steps, stepped=stepped, present=present)
