"""Stochastic variance-reduced gradients."""

import math
from collections import OrderedDict
from typing import Any

import pytensor.tensor as pt

from optrules.core.arguments import labelled, read_arguments, shared_parameters
from optrules.core.inner import Inner
from optrules.core.kinds import Numeric
from optrules.core.objective import Objective
from optrules.core.rules import WrapperOrRule, traits
from optrules.core.state import State
from optrules.core.updates import Updates
from optrules.graph import Tensor
from optrules.graph.checks import is_finite
from optrules.graph.precision import as_update
from optrules.runs.finding import records
from optrules.sgd import sgd


class _WithSnapshot(WrapperOrRule):
    default = sgd

    def snapshot(self, loss_or_grads: Any, updates: Any, weight: Any = 1) -> Updates:
        """Updates for a function that you call on each minibatch of the data, between steps.

        They set θ̃ = θ and make μ the mean gradient of the calls since θ last moved, each counting
        by `weight`, such as its number of rows. A gradient that is not finite is left out.
        `updates` are those of the training step.
        """
        weight = Numeric("a finite number above 0", lambda x: 0 < x < math.inf).clean(
            weight, "snapshot's weight"
        )
        passes: list[Any] = [
            (place, record, {(x.slot, x.label): x for x in record.entries})
            for record in records(updates)
            for place in record.places
            if place.name == "svrg"
        ]
        if not passes:
            raise ValueError("svrg.snapshot needs the updates that svrg returned, after the loss.")
        new: Updates = OrderedDict()
        for place, record, entries in passes:
            model = shared_parameters(
                labelled({x: entries[None, x].variable for x in record.labels})
            )
            trained = [p for p in model if p.label in place.labels]
            given = read_arguments(loss_or_grads, model, trained, None).grads
            params, grads = [p.variable for p in trained], [given[p.position] for p in trained]
            anchors, means = (
                [entries[f"{place.scope}.{name}", p.label] for p in trained]
                for name in ("anchor", "mean")
            )
            seen = entries[f"{place.scope}.seen", None]
            _add_batch(new, params, grads, anchors, means, seen, weight)
        return new


def _add_batch(
    new: Updates, params: Any, grads: Any, anchors: Any, means: Any, seen: Any, weight: Any
) -> None:
    usable = pt.stack([is_finite(g).all() for g in grads]).all() & pt.gt(weight, 0)
    moved = [pt.neq(p, x.tensor).any() for p, x in zip(params, anchors, strict=True)]
    total = pt.switch(pt.stack(moved).any(), 0, seen.tensor) + weight
    share = weight / pt.switch(usable, total, 1)
    values = [(seen, total), *zip(anchors, params, strict=True)]
    for x, g in zip(means, grads, strict=True):
        values.append((x, (1 - share).astype(x.dtype) * x.tensor + share.astype(x.dtype) * g))
    for x, value in values:
        value = pt.switch(usable, value, x.tensor).astype(x.dtype)
        new[x.variable] = as_update(x.variable, x.within(new.get(x.variable, x.variable), value))


@traits(runs_first=1, one_process=True)
@_WithSnapshot.of
def svrg(
    inner: Inner,
    params: list[Tensor],
    grads: list[Tensor],
    state: State,
    t: Tensor,
    *,
    _objective: Objective,
) -> list[Tensor]:
    """SVRG (Johnson and Zhang, 2013). It wraps a rule, or is called as one and wraps `sgd`.

    The rule gets g(θ) - g(θ̃) + μ, with both gradients on the same batch and random draws.
    `svrg.snapshot` sets θ̃ and μ, the full-data gradient there. Until then the rule gets g(θ).
    Wherever it is in a stack, it runs before every wrapper but `sam`.
    """
    if inner._has_tables:
        raise ValueError("svrg's μ reaches every row at every step, so it cannot hold sparse_rows.")
    ready = state.seen > 0
    anchored = _objective.grads_at([pt.switch(ready, state[p].anchor, p) for p in params])
    triples = zip(params, grads, anchored, strict=True)
    return inner([pt.switch(ready, g - old + state[p].mean, g) for p, g, old in triples])
