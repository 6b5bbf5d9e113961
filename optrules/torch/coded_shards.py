"""Sharded state whose codec has scales, in a form that any number of ranks can load.

A slot is a dict. Its "codes" are placed as the parameter is. Its "scales" have a row for each slice
along the sharded axis, and a rank's scales fill its own rows from the start. Its "cut" has that
axis and a shard's length. No shape depends on the number of ranks, and saving needs no collective.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch

from optrules.stacks.parameters import Parameter
from optrules.state.codecs import Codec
from optrules.torch.dtensors import LocalShard, is_dtensor, local_part
from optrules.torch.slot_names import STEP

Pieces = Mapping[str, torch.Tensor]
_SLAB = 2**14  # Entries. It is a whole number of blocks.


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
        codes = local_part(codes, local.whole)
        scales = local_part(scales, local.whole, _by_rows(local))
        return torch.from_numpy(_joined(codec, _on_host(codes), _on_host(scales)))
    return _Saved(codec, _on_host(codes), _on_host(scales), axis, length).recoded(local, target)


def from_unsharded(held: torch.Tensor, local: LocalShard, target: Codec) -> torch.Tensor:
    """This rank's array, from that of a run with no shards."""
    codec, shape = codec_for(held), tuple(local.whole.shape)
    if not codec or held.shape != codec.zeros(shape).shape:
        raise ValueError(
            f"{local.param.label} has shape {shape}, but its state has shape {tuple(held.shape)}."
        )
    array, size = _on_host(held), math.prod(shape)
    codes, scales = array[:size].reshape(shape), array[len(array) - codec.scale_bytes(size) :]
    return _Saved(codec, codes, scales, 0, max(shape[0], 1)).recoded(local, target)


@dataclass
class _Saved:
    """All of a slot, from shards of `length` slices along `axis`."""

    codec: Codec
    codes: np.ndarray
    scales: np.ndarray
    axis: int
    length: int

    def recoded(self, local: LocalShard | None, target: Codec) -> torch.Tensor:
        """This rank's array. It goes a slab at a time, so that no wide copy is made."""
        shape = local.param.shape if local else self.codes.shape
        held, size = np.array(target.zeros(shape), order="C"), math.prod(shape)
        flat = held.reshape(-1)
        scales = flat[len(flat) - target.scale_bytes(size) :]
        for start in range(0, size, _SLAB):
            stop = min(start + _SLAB, size)
            index = list(np.unravel_index(np.arange(start, stop), shape))
            if local and local.shard:
                index[local.shard.axis] += local.shard.start
            slab = target.encoded(self._values_at(index))
            low, high = target.scale_bytes(start), target.scale_bytes(stop)
            flat[start:stop] = slab[: stop - start]
            scales[low:high] = slab[len(slab) - (high - low) :]
        return torch.from_numpy(held).view(getattr(torch, target.torch_dtype or "float32"))

    def _values_at(self, index: list[np.ndarray]) -> np.ndarray:
        along = index[self.axis]
        values = np.empty(len(along), "float32")
        for first in range(along.min() // self.length * self.length, along.max() + 1, self.length):
            if not (is_inside := (first <= along) & (along < first + self.length)).any():
                continue
            codes = self.codes[(slice(None),) * self.axis + (slice(first, first + self.length),)]
            own = [x[is_inside] for x in index]
            own[self.axis] -= first
            places = np.ravel_multi_index(own, codes.shape)
            start, stop = places[0] - places[0] % _SLAB, places[-1] + 1
            scales = self.scales[first:].reshape(-1)[self.codec.scale_bytes(start) :]
            held = _joined(self.codec, codes.flat[start:stop], scales)
            values[is_inside] = self.codec.decoded(held, (stop - start,))[places - start]
        return values


def codec_for(value: object) -> Codec | None:
    """The one whose arrays have this tensor's dtype."""
    dtype = str(getattr(value, "dtype", None)).removeprefix("torch.")
    return next((x() for x in Codec.by_name.values() if x.torch_dtype == dtype), None)


def _by_rows(local: LocalShard) -> list[object]:
    rows = torch.distributed.tensor.Shard(0)
    return [x if x.is_replicate() else rows for x in local.whole.placements]


def _on_host(tensor: torch.Tensor) -> np.ndarray:
    return (tensor.full_tensor() if is_dtensor(tensor) else tensor).cpu().contiguous().numpy()


def _joined(codec: Codec, codes: np.ndarray, scales: np.ndarray) -> np.ndarray:
    held, size = np.array(codec.zeros(codes.shape)), codec.scale_bytes(codes.size)
    held[: codes.size] = codes.reshape(-1)
    held[len(held) - size :] = scales.reshape(-1)[:size]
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
