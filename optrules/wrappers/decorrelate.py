"""A change of coordinates in which a vector's gradients are uncorrelated."""

import numpy as np
import pytensor.tensor as pt

from optrules.toolkit import (
    Count,
    Inner,
    PositiveInt,
    Selector,
    State,
    Tensor,
    norm,
    require_whole,
    scale_to,
    wrapper,
)
from optrules.wrappers.cholesky import FullRank


@wrapper
def decorrelate(
    inner: Inner,
    params: list[Tensor],
    grads: list[Tensor],
    state: State,
    t: Tensor,
    after: Count = 100,
    max_size: PositiveInt = 256,
    *,
    only: Selector = None,
    exclude: Selector = None,
) -> list[Tensor]:
    """Run the rule on W·g, and take the step Wᵀ·u, for each vector of up to `max_size` entries.

    W is unit lower triangular, and makes the entries of W·x uncorrelated, x being g minus 0.9 times
    the last g. A rule with a rate for each element can then follow a narrow valley that lies across
    the axes.

    For the first `after` steps W is the identity, and only the size of each entry of x is noted.
    Those sizes start a scatter matrix C = W⁻¹·D·W⁻ᵀ, with D diagonal, which is then updated in its
    factors:

        C ← C + min(0.1, n/100)·x·xᵀ / (xᵀ·C⁻¹·x)

    A vector of n entries costs n² memory and time. Each entry of its step is a sum of up to n of
    the rule's, so it can be that many times the rate.

    PyMC's full-rank parameters, `mu` and `L_tril`, outgrow the default `max_size` at 23 unknowns.
    Past it, they are first put in the coordinates of their own Cholesky factor, which gives the
    natural gradient (Tan, 2021).
    """
    vectors = [p for p in params if p.ndim == 1 and 1 < p.type.shape[0] <= max_size]
    require_whole(*vectors)
    for p in vectors:
        state[p].declare(basis=np.eye(p.type.shape[0], dtype=p.dtype))
    # The basis from before this gradient, so that the step is linear in it and has no bias.
    bases = {p: state[p].basis for p in vectors}
    given = dict(zip(params, grads, strict=True))
    if full_rank := FullRank.among(params, larger_than=max_size):
        given |= full_rank.gradients(given)
    for p in vectors:
        _learn(state[p], given[p], state[p].own_t, after)
    turned = [_times(bases[p], g) if p in bases else g for p, g in given.items()]
    steps = dict(zip(params, inner(turned, follow=True), strict=True))
    steps |= {p: (bases[p] * steps[p][:, None]).sum(axis=0) for p in bases}
    return list((steps | full_rank.steps(steps) if full_rank else steps).values())


def _learn(own: State, g: Tensor, t: Tensor, after: Tensor) -> None:
    """Add one sample x to the scatter matrix W⁻¹·diag(spread²)·W⁻ᵀ, in those factors.

    Samples count by direction alone, as in Tyler's estimator, so a wild one does little harm.
    The matrix is never formed, since its condition number is the square of the Hessian's.
    """
    size = g.type.shape[0]
    weight = min(0.1, size / 100)
    # Not the whole change: a steady gradient would then seem to have no size, and get huge steps.
    x = pt.switch(t > 1, _times(own.basis, g - 0.9 * own.previous), 0)
    own.previous = g
    learning = t > after
    spread = pt.switch(learning & (own.spread > 0), own.spread, _running_size(own.spread, x))
    divisor = pt.switch(spread > 0, spread, 1)
    length = norm(x / divisor)
    (z,) = scale_to([x / divisor], length, weight**0.5, length.root > 0)
    z = pt.switch(learning, z, 0)
    # The factors of I + z·zᵀ have a closed form in these running sums.
    before = 1 + _sum_of_earlier(z**2)
    earlier = _sum_of_earlier((z / divisor)[:, None] * own.basis)
    own.basis = own.basis - (z * divisor / before)[:, None] * earlier
    own.spread = spread * pt.sqrt(1 + z**2 / before) * pt.exp(-pt.log1p((z**2).sum()) / 2 / size)


def _running_size(size: Tensor, x: Tensor) -> Tensor:
    return 0.98 * size + 0.02 * abs(x)


def _times(matrix: Tensor, vector: Tensor) -> Tensor:
    return (matrix * vector).sum(axis=1)


def _sum_of_earlier(rows: Tensor) -> Tensor:
    shifted = pt.concatenate([pt.zeros_like(rows[:1]), rows[:-1]])
    return pt.specify_shape(pt.cumsum(shifted, axis=0), rows.type.shape)
