"""Between a state dict in torch's layout and the rule's entries.

torch has no place for state of the whole model, so that goes with the first parameter's.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from optrules.records.entries import Entry
from optrules.runs.snapshots import matched, restore
from optrules.stacks.parameters import Parameter
from optrules.state.codecs import Codec, codec_named
from optrules.torch.coded_shards import codec_for, from_unsharded, own_part
from optrules.torch.dtensors import LocalShard, is_dtensor, local_part
from optrules.torch.engine import Engine
from optrules.torch.slot_names import SHAPE, STEP
from optrules.torch.tensor_state import Slots

Saved = Mapping[torch.Tensor | str, Mapping[str, torch.Tensor | None]]
WHOLE_MODEL = "model"  # Format 1 had that state under this key.


def exported(engine: Engine, tensors: list[torch.Tensor]) -> dict[int, Slots]:
    """The state by position in `tensors`. As in torch, large tensors are not copied."""
    saved = {(x.label, x.slot) for x in engine.record.entries if x.saved}
    params = {p.array: p for p in engine.params}
    found = {
        i: engine.state.exported(params[x], saved)
        for i, x in enumerate(tensors)
        if x in params and engine.state.shown.get(x)
    }
    if found:
        found[min(found)] |= engine.state.exported(None, saved)
    # `set_optimizer_state_dict` wants a key for a tensor that only the rule has frozen.
    return found | {i: {} for i, x in enumerate(tensors) if x.requires_grad and x not in params}


def load(engine: Engine, state: Saved, is_old: bool) -> None:
    """Check all of `state`, and then load it. A parameter that it lacks is left with none."""
    entries = [x for x in engine.record.entries if x.slot and x.saved]
    by_slot = {(x.label, x.slot): x for x in entries}
    params, values = {p.array: p for p in engine.params}, dict[str, np.ndarray]()
    for owner, slots in state.items():
        p = params.get(owner)
        own_names = engine.state.full_names(p) if p else {}
        given = slots if is_old or not p or STEP in slots else {STEP: torch.ones(()), **slots}
        if p:
            _check(p, given)
        for key, value in given.items():
            slot = own_names.get(key, key)
            is_own = p is not None and (is_old or key in own_names or (None, slot) not in by_slot)
            entry = by_slot.get((p.label if p and is_own else None, slot))
            if value is not None and key != SHAPE:
                local = engine.state.shard_of(p, slot) if p and entry and entry.label else None
                target = codec_named(entry.codec if entry else "")
                own = _on_this_rank(value, p, local, target)
                values.update([_named(slot, p, entry, own)])
    labels = {params[x].label for x in state if x in params}
    wanted = {x.name: x for x in entries if is_old or x.label in (None, *labels)}
    if not is_old:
        # A run that comes from torch has only its rule's state, and no count for the model.
        rules = {x.scope for x in entries if str(x.slot).endswith(".own_t")}
        steps = [x for name, x in values.items() if ".own_t[" in name]
        if not any(name in values for name, x in wanted.items() if not x.label):
            wanted = {k: x for k, x in wanted.items() if x.scope in rules and (x.label or steps)}
        for clock in (x for x in entries if steps and str(x.slot).endswith(".t") and not x.label):
            if clock.name not in values or len(rules) == 1:
                values[clock.name] = np.asarray(max([*steps, values.get(clock.name, 0)]), "int64")
            wanted[clock.name] = clock
    forms = {name: (str(x.dtype), x.shape) for name, x in values.items()}
    match = matched([engine.record], wanted, forms, False, "The state", False)
    mismatched = [
        f"{name} of shape {forms[name][1]}" if name in forms else name
        for name in match.report.mismatched
    ]
    if faults := [*match.report.missing, *match.report.unexpected, *mismatched]:
        raise ValueError(
            f"This state is not from {engine.record.text} on these parameters, so nothing was "
            "loaded. These entries are missing, unexpected or of another form: "
            f"{', '.join(faults[:8])}."
        )
    engine.state.shown.clear()
    fresh = [x for x in entries if not x.label and x not in match.sources]
    restore([engine.record], match._replace(fresh=fresh), lambda name, x: x.write(values[name]))


def _check(p: Parameter, slots: Mapping[str, torch.Tensor | None]) -> None:
    if (shape := slots.get(SHAPE)) is not None and tuple(shape.tolist()) != p.shape:
        raise ValueError(f"{p.label} has shape {p.shape}, but its state is for {shape.tolist()}.")
    if (step := slots.get(STEP)) is not None and not 0 <= float(step) < np.inf:
        raise ValueError(f"The state for {p.label} has a step count of {float(step)}.")
    for key, pieces in slots.items():
        if isinstance(pieces, Mapping) and step is not None and pieces.get(STEP, step) != step:
            raise ValueError(
                f"{key} of {p.label} is from another step than the rest of its state. torch leaves "
                "it so if you load another precision with broadcast_from_rank0."
            )


def _on_this_rank(
    given: Any, p: Parameter | None, local: LocalShard | None, target: Codec
) -> torch.Tensor:
    if p and isinstance(given, Mapping):
        return own_part(given, p, local, target)
    if local and np.shape(given) == local.whole.shape:
        return local_part(torch.as_tensor(given), local.whole)
    whole = given.full_tensor() if is_dtensor(given) else torch.as_tensor(given)
    return from_unsharded(whole, local, target) if local else whole


def _named(
    slot: str, p: Parameter | None, entry: Entry | None, value: torch.Tensor
) -> tuple[str, np.ndarray]:
    """A value as a checkpoint would hold it. torch casts all state to its parameter's dtype."""
    value, codec = value.detach().cpu().to_dense(), ""
    is_float = entry is not None and "float" in entry.dtype
    is_coded = entry is not None and (entry.codec or (is_float and not value.is_floating_point()))
    if is_coded and (found := codec_for(value)):
        codec = f":{found.name}"
        value = value.view(getattr(torch, f"int{8 * value.element_size()}"))
    else:
        dtype = "float64" if entry is None else "float32" if entry.codec else entry.dtype
        value = value.to(getattr(torch, dtype))
    has_label = p is not None and (entry is None or entry.label is not None)
    return slot + (f"{codec}[{p.label}]" if p and has_label else ""), value.numpy()
