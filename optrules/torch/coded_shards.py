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

Pieces = Mapping[str, torch.Tensor]


def exported(held: torch.Tensor, codec: Codec, local: LocalShard) -> Pieces | torch.Tensor:
    """A shard may end after any slice. If a slice is one or two entries, bfloat16 is smaller."""
    shape, (axis, _), tensor = local.param.shape, local.cut, torch.distributed.tensor
    entries = _in_a_slice(shape, axis)
    if (width := codec.scale_bytes(entries)) >= entries:
        values = torch.tensor(codec.decoded(held.cpu().numpy(), shape))
        return local.shown(values.to(held.device, torch.bfloat16))
    start = len(held) - codec.scale_bytes(math.prod(shape))
    end = start + shape[axis] * width
    if end > len(held):  # The codes are copied too, or a later step would change them alone.
        held = torch.nn.functional.pad(held, (0, end - len(held)))
    scales = tensor.DTensor.from_local(
        # The same memory with no storage offset, which `async_save` cannot take in a DTensor.
        torch.from_dlpack(held[start:end]).view(shape[axis], width),
        local.whole.device_mesh,
        [x if x.is_replicate() else tensor.Shard(0) for x in local.whole.placements],
        shape=(local.whole.shape[axis], width),
        stride=(width, 1),
    )
    codes = local.shown(held[: math.prod(shape)].view(shape))
    return {"codes": codes, "scales": scales, "cut": torch.tensor(local.cut, device=held.device)}


def own_part(
    pieces: Pieces, p: Parameter, local: LocalShard | None, as_coded: bool
) -> torch.Tensor:
    """This rank's array, or its values. If the ranks' borders have moved, it is a collective."""
    codec, (axis, length) = _checked_codec(pieces, p), pieces["cut"].tolist()
    codes, scales = pieces["codes"], pieces["scales"]
    shard = local.shard if local else None
    if local and shard and local.cut == (axis, length):
        rows = scales.to_local() if is_dtensor(scales) else scales[shard.start :]
        return torch.from_numpy(_joined(codec, local_part(codes, p.array), rows))
    codes, scales = (x.full_tensor() if is_dtensor(x) else x for x in (codes, scales))
    values = np.empty(p.shape, "float32")  # Only the shards that overlap ours are ever touched.
    starts = range(0, p.shape[axis], length)
    if shard and shard.axis % len(p.shape) == axis:
        starts = range(shard.start - shard.start % length, shard.start + shard.length, length)
    for start in starts:
        index = *[slice(None)] * axis, slice(start, start + length)
        held = _joined(codec, codes[index], scales[start:])
        values[index] = codec.decoded(held, tuple(codes[index].shape))
    values = np.array(shard.sliced(np, values)) if shard else values
    return torch.from_numpy(codec.encoded(values) if as_coded else values)


def _in_a_slice(shape: tuple[int, ...], axis: int) -> int:
    return math.prod(shape[:axis] + shape[axis + 1 :])


def _joined(codec: Codec, codes: torch.Tensor, scales: torch.Tensor) -> np.ndarray:
    held = np.array(codec.first(np.broadcast_to(np.float32(0), codes.shape)))
    size = codec.scale_bytes(codes.numel())
    held[: codes.numel()] = codes.flatten().cpu().numpy()
    held[len(held) - size :] = scales.flatten()[:size].cpu().numpy()
    return held


def _checked_codec(pieces: Pieces, p: Parameter) -> Codec:
    forms = {key: tuple(getattr(x, "shape", ())) for key, x in pieces.items()}
    if forms.get("cut") == (2,) and (codec := codec_for(pieces.get("codes"))):
        axis, length = pieces["cut"].tolist()
        if 0 <= axis < len(p.shape) and length > 0:
            rows = p.shape[axis], codec.scale_bytes(_in_a_slice(p.shape, axis))
            if forms == {"codes": p.shape, "scales": rows, "cut": (2,)}:
                return codec
    raise ValueError(f"{p.label} has shape {p.shape}, but its narrow state has the parts {forms}.")


def codec_for(value: object) -> Codec | None:
    """The one whose arrays have this tensor's dtype."""
    dtype = str(getattr(value, "dtype", None)).removeprefix("torch.")
    return next((x() for x in Codec.by_name.values() if x.torch_dtype == dtype), None)
