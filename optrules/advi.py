"""A stack for variational inference that needs no tuning."""

from optrules.rules.adagain import adagain
from optrules.schedules import polynomial
from optrules.toolkit import PositiveInt, Rule, preset
from optrules.wrappers.decorrelate import decorrelate
from optrules.wrappers.guard import nan_guard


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
