"""What torch's optimizers call a slot, so that `optimizer.state` looks like theirs."""

from collections.abc import Collection

from optrules.stacks.stack import Stack
from optrules.state.slots import Slot

STEP = "step"
SHAPE = "shape"  # In a state dict, beside slots whose codec hides the parameter's.
_MOMENTS = {"m": "exp_avg", "v": "exp_avg_sq", "v_max": "max_exp_avg_sq"}
_BY_RULE = {
    "adam": _MOMENTS,
    "adamw": _MOMENTS,
    "radam": _MOMENTS,
    "sgd": {"momentum_buffer": "momentum_buffer"},
    "rmsprop": {"v": "square_avg", "mean": "grad_avg", "momentum_buffer": "momentum_buffer"},
    "adagrad": {"sum_sq": "sum"},
    "muon": {"m": "momentum_buffer"},
}
# Those of torch's other optimizers, so that their state is refused and not kept as notes.
_OTHERS = "acc_delta ax eta exp_inf mu mu_product prev step_size row_var col_var variance n_iter"
_TORCHS = {STEP, SHAPE, *_OTHERS.split(), *(x for own in _BY_RULE.values() for x in own.values())}


def torch_names(stack: Stack, slots: Collection[Slot]) -> dict[str, str]:
    """The parameters' keys, by our full names. Any other slot keeps its own, as "ema.average"."""
    # A state dict holds the whole model's slots among the first parameter's.
    names = {x.name: f"{x.name}.own" for x in slots if not x.param}
    for base in (leaf.layers[-1] for leaf in stack.leaves):
        own = {"own_t": STEP, **_BY_RULE.get(base.definition.name, {})}
        names |= {f"{base.scope}.{ours}": theirs for ours, theirs in own.items()}
    return names


def is_slot_name(key: object) -> bool:
    """Whether a key in a parameter's state could be a rule's, and so is no note of the user's."""
    return key in _TORCHS or "." in str(key)
