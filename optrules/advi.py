"""A stack for variational inference that needs no tuning."""

from optrules.adagain import adagain
from optrules.core.kinds import PositiveInt
from optrules.core.presets import preset
from optrules.core.rules import Rule
from optrules.decorrelate import decorrelate
from optrules.guard import nan_guard
from optrules.schedules import polynomial


@preset
def advi(steps: PositiveInt = 10_000) -> Rule[...]:
    """A rule for `pm.fit(steps, obj_optimizer=advi(steps))` that needs no learning rate.

    It is `adagain` inside `decorrelate` and `nan_guard`, with a rate that dies away over `steps`.
    """
    base = adagain(
        learning_rate=polynomial(0.1, 1e-5, steps, power=4),
        # A short memory while the gradients shrink, and then a long one for rare minibatch rows.
        beta2=polynomial(0.95, 0.999, steps, power=4),
        # The gains also wander, which must not add up to more in a longer fit.
        gain_rate=0.08 * min(1, 10_000 / steps) ** 0.5,
    )
    # Far from the optimum, a chance correlation would throw a log scale out of range.
    return nan_guard(decorrelate(base, after=steps // 5), patience=500)
