"""Sharded state whose codec has scales, in a form that any number of ranks can load.

A slot is a dict. Its "codes" are placed as the parameter is. Its "scales" have a row for each slice
along the sharded axis, and a rank's scales fill its own rows from the start. Its "cut" has that
axis and a shard's length. No shape depends on the number of ranks, and saving needs no collective.
"""

import math
from collections.abc import Mapping

import numpy as np
import torch

from optrules.stacks.parameters import Parameter
from optrules.state.codecs import Codec
from optrules.torch.dtensors import LocalShard, is_dtensor, local_part
from optrules.torch.slot_names import STEP

Pieces = Mapping[str, torch.Tensor]


def exported(held: torch.Tensor, codec: Codec, local: LocalShard, step: torch.Tensor) -> Pieces:
    """A copy. The scales cannot be a view, since torch's tools crash on a DTensor at an offset."""
    shape, (axis, _) = local.param.shape, local.cut
    width = codec.scale_bytes(local.param.slice_size(axis))
    size = codec.scale_bytes(math.prod(shape))
    rows = held.new_zeros(shape[axis], width)
    rows.view(-1)[:size] = held[len(held) - size :]
    scales = torch.distributed.tensor.DTensor.from_local(
        rows,
        local.whole.device_mesh,
        _by_rows(local),
        shape=(local.whole.shape[axis], width),
        stride=(width, 1),
    )
    return {
        "codes": local.shown(held[: math.prod(shape)].view(shape).clone()),
        "scales": scales,
        "cut": torch.tensor(local.cut, device=held.device),
        STEP: step.to("cpu", torch.int64, copy=True),  # To notice a load that missed this slot.
    }


def own_part(pieces: Pieces, p: Parameter, local: LocalShard | None, target: Codec) -> torch.Tensor:
    """This rank's array. If the ranks' borders have moved, it is a collective."""
    codec, (axis, length) = _checked_codec(pieces, p), pieces["cut"].tolist()
    codes, scales = pieces["codes"], pieces["scales"]
    if local and local.cut == (axis, length):
        rows = local_part(scales, local.whole, _by_rows(local))
        return torch.from_numpy(_joined(codec, local_part(codes, local.whole), rows))
    codes, scales = (x.full_tensor() if is_dtensor(x) else x for x in (codes, scales))
    starts = range(0, p.shape[axis], length)
    if local and (shard := local.shard) and local.cut[0] == axis:
        starts = range(shard.start - shard.start % length, shard.start + shard.length, length)
    values = np.empty(p.shape, "float32")  # Only the shards that overlap ours take memory.
    for start in starts:
        index = *[slice(None)] * axis, slice(start, start + length)
        held = _joined(codec, codes[index], scales[start:])
        values[index] = codec.decoded(held, tuple(codes[index].shape))
    return own_values(values, local, target)


def own_values(whole: np.ndarray, local: LocalShard | None, target: Codec) -> torch.Tensor:
    values = np.array(local.shard.sliced(np, whole)) if local and local.shard else whole
    held = torch.from_numpy(target.encoded(values))
    return held.view(getattr(torch, target.torch_dtype or "float32"))


def codec_for(value: object) -> Codec | None:
    """The one whose arrays have this tensor's dtype."""
    dtype = str(getattr(value, "dtype", None)).removeprefix("torch.")
    return next((x() for x in Codec.by_name.values() if x.torch_dtype == dtype), None)


def _by_rows(local: LocalShard) -> list[object]:
    rows = torch.distributed.tensor.Shard(0)
    return [x if x.is_replicate() else rows for x in local.whole.placements]


def _joined(codec: Codec, codes: torch.Tensor, scales: torch.Tensor) -> np.ndarray:
    held = np.array(codec.first(np.broadcast_to(np.float32(0), codes.shape)))
    size = codec.scale_bytes(codes.numel())
    held[: codes.numel()] = codes.flatten().cpu().numpy()
    held[len(held) - size :] = scales.flatten()[:size].cpu().numpy()
    return held


def _checked_codec(pieces: Pieces, p: Parameter) -> Codec:
    forms = {key: (x.dtype, tuple(x.shape)) for key, x in pieces.items() if torch.is_tensor(x)}
    cut = pieces["cut"].tolist() if forms.get("cut") == (torch.int64, (2,)) else None
    fault = f"{p.label} has shape {p.shape}, but its narrow state has {forms}, cut {cut}."
    if not cut or not (codec := codec_for(pieces.get("codes"))):
        raise ValueError(fault)
    axis, length = cut
    if axis not in range(len(p.shape)) or not 0 < length <= max(p.shape[axis], 1):
        raise ValueError(fault)
    dtype = pieces["codes"].dtype
    rows = p.shape[axis], codec.scale_bytes(p.slice_size(axis))
    if forms.get("codes") != (dtype, p.shape) or forms.get("scales") != (dtype, rows):
        raise ValueError(fault)
    return codec
