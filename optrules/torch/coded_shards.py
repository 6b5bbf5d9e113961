"""Sharded state whose codec spans entries, in a form that any number of ranks can load.

If the codec keeps a parameter's rows apart, each section of its array is a DTensor with those rows,
on the live memory. Their keys are numbered: "exp_avg.0". Otherwise the values are a bfloat16 copy.
"""

import math
from collections import defaultdict
from collections.abc import Mapping

import torch

from optrules.stacks.parameters import Parameter
from optrules.state.codecs import Codec
from optrules.torch.dtensors import is_dtensor, local_part
from optrules.torch.local_tensors import Local
from optrules.torch.slot_names import SHAPE


def exported(key: str, held: torch.Tensor, codec: Codec, local: Local) -> dict[str, torch.Tensor]:
    whole, shape = local.whole, local.param.shape
    if not (widths := codec.row_widths(math.prod(whole.shape[1:])) if _has_rows(whole) else []):
        values = torch.tensor(codec.decoded(held.cpu().numpy(), shape))
        return {key: local.shown(values.to(held.device, torch.bfloat16))}
    found, start = {SHAPE: torch.tensor(whole.shape, device=held.device)}, 0
    for i, width in enumerate(widths):
        rows = held[start : (start := start + shape[0] * width)].view(shape[0], width)
        found[f"{key}.{i}"] = torch.distributed.tensor.DTensor.from_local(
            rows, whole.device_mesh, whole.placements, shape=(len(whole), width), stride=(width, 1)
        )
    return found


def joined(p: Parameter, slots: Mapping[str, torch.Tensor | None]) -> dict[str, torch.Tensor]:
    """A state dict's slots, with this rank's part of any sections end to end again."""
    found, sections = {}, defaultdict(list)
    for key, value in ((k, x) for k, x in sorted(slots.items()) if x is not None):
        name, _, number = key.rpartition(".")
        if number.isdigit():
            sections[name].append(_own_rows(p, value))
        else:
            found[key] = value
    return found | {name: torch.cat(x) for name, x in sections.items()}


def _own_rows(p: Parameter, section: torch.Tensor) -> torch.Tensor:
    if not is_dtensor(p.array):
        return (section.full_tensor() if is_dtensor(section) else section).flatten()
    if not _has_rows(p.array):
        raise ValueError(
            f"The narrow state for {p.label} is in rows, so it cannot be loaded with the "
            f"placements {p.array.placements}. Load it into a rule without low_precision first."
        )
    return local_part(section, p.array).flatten()


def _has_rows(whole: torch.Tensor) -> bool:
    return all(x.is_replicate() or x.is_shard(0) for x in whole.placements)
