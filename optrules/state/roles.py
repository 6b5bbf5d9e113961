"""What a slot can be declared to mean, for `metrics`, `averaged` and checkpoints."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from optrules.pickling import Stored


@dataclass(frozen=True, eq=False)
class Metric(Stored):
    """Declares a slot that `optrules.metrics` shows: `state.declare(scale=Metric(1))`.

    A parameter's slot is shown as a dict by parameter name, and so is a whole-model vector with an
    entry for each parameter. If it is boolean, the names where it is true are listed instead.

    Args:
        start: The slot's first value, as for any other slot.
        name: Its key in `metrics`, if that is not the slot's own name.
        saved: Whether checkpoints hold it. If not, a load puts it back to `start`, so no step may
            depend on it.
    """

    start: Any = 0
    _: KW_ONLY
    name: str | None = None
    saved: bool = True


@dataclass(frozen=True, eq=False)
class Average(Stored):
    """Declares the slot that `optrules.averaged` swaps in: `state[p].declare(mean=Average("n"))`.

    Args:
        weight: The name of a scalar slot of the same parameter. While that is 0, the average is not
            yet set, and `averaged` leaves the parameter alone.
    """

    weight: str


SlotRole = Metric | Average
