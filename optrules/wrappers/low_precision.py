"""Moments in a half or a quarter of the memory."""

from typing import Literal

import numpy as np
import pytensor.tensor as pt

from optrules.toolkit import Bfloat16, EightBits, Inner, Selector, State, Tensor, wrapper

_LARGEST = np.float32(2**63)  # Its square is finite.


@wrapper(alike=True, ignores_zeros=True)
def low_precision(
    inner: Inner,
    params: list[Tensor],
    grads: list[Tensor],
    state: State,
    t: Tensor,
    *,
    bits: Literal[16, 8] = 16,
    only: Selector = None,
    exclude: Selector = None,
) -> list[Tensor]:
    """Keep the moments of the rule, and of any wrapper inside, in 16 or 8 bits.

    Arithmetic is in the parameter's dtype. Each store rounds up or down at random, so that it is
    right on average and an average with β = 0.999 still follows its input (Zamirai et al., 2020).
    The draws depend only on the step count, the slot's name and the element's position.

    16 bits are bfloat16. 8 bits are a float with three bits of mantissa, under a scale for each
    block of 128 entries. A block with negative entries spans a range of 2^16. One with none, as in
    a second moment, spans 2^32, and rounds what lies below that up, so that no step grows by it.
    They cannot hold infinity, so a finite gradient is clipped to ±2^63.

    Scalars, `soap`'s matrices and the averages that `averaged` swaps in keep their precision. So
    does a tensor of up to 32 entries with 8 bits. A DTensor that is a vector, or a very thin
    matrix, gets bfloat16 in their place. PyTorch mode does not have this wrapper.
    """
    if bits == 16:
        return inner(grads, codec=Bfloat16())
    return inner(list(map(_bounded, grads)), codec=EightBits())


def _bounded(g: Tensor) -> Tensor:
    """Each of these switches is one instruction, where `clip` takes three."""
    capped = pt.switch(g > _LARGEST, _LARGEST, g)
    return pt.switch(abs(g) < np.inf, pt.switch(capped < -_LARGEST, -_LARGEST, capped), g)
