"""DTensor parameters, as FSDP2 and tensor parallelism make them."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING

import torch

from optrules.plan.sharding import Shard
from optrules.stacks.parameters import Parameter
from optrules.torch.local_tensors import Local

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def is_dtensor(value: object) -> bool:
    """Importing the class is slow, and none can exist until someone has."""
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def local_memory(tensor: torch.Tensor) -> torch.Tensor:
    """A DTensor's part on this rank, or any other tensor itself."""
    return tensor.to_local() if is_dtensor(tensor) else tensor


def placed_like(part: torch.Tensor, like: "DTensor") -> "DTensor":
    """It holds `part` itself, where `from_local` would copy an offloaded one to the GPU."""
    kind = torch.distributed.tensor.DTensor
    blank = torch.empty(part.shape, dtype=part.dtype, device="meta")
    form = kind.from_local(
        blank, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
    )
    return kind(part, form._spec, requires_grad=False)  # noqa: SLF001


def sharded_axis(tensor: "DTensor") -> int:
    """The axis that is cut among the most ranks, even if that is one. If none is cut, it is 0."""
    shards = [i for i, x in enumerate(tensor.placements) if x.is_shard()]
    if not shards:
        return 0
    return tensor.placements[max(shards, key=tensor.device_mesh.size)].dim % tensor.ndim


class LocalShard(Local):
    """This rank's part. `shard` is None if every rank has all of it."""

    def __init__(self, param: Parameter) -> None:
        self.shard, self.group = _shard_of(param)
        super().__init__(param, self.shard.of(param.shape) if self.shard else param.shape)

    @property
    def cut(self) -> tuple[int, int]:
        """The sharded axis, and a full shard's length."""
        axis, ranks = sharded_axis(self.whole), self.group.size() if self.shard else 1
        return axis, max(1, math.ceil(self.whole.shape[axis] / ranks))

    def tensor(self) -> torch.Tensor:
        return self.whole.detach().to_local()

    def gradient(self, grad: "DTensor") -> torch.Tensor:
        return local_part(grad, self.whole)

    def finish(self) -> None:
        torch.autograd.graph.increment_version(self.whole)

    def shown(self, state: torch.Tensor) -> "DTensor":
        return placed_like(state, self.whole)


class Gathered(Local):
    """All of a tensor that is too short to share out. Every rank steps it, and keeps its part."""

    def __init__(self, param: Parameter) -> None:
        super().__init__(param, param.shape)
        self._copy = self.whole.detach().full_tensor()

    def tensor(self) -> torch.Tensor:
        return self._copy.copy_(self.whole.detach().full_tensor())

    def gradient(self, grad: "DTensor") -> torch.Tensor:
        return grad.detach().full_tensor()

    def finish(self) -> None:
        self.whole.detach().to_local().copy_(local_part(self._copy, self.whole))


def local_for(param: Parameter) -> Local:
    """The choice is the same for any number of ranks, so that their state dicts agree."""
    local, placements = LocalShard(param), param.array.placements
    is_short = any(x.is_shard() and param.shape[x.dim] < 2 for x in placements)
    return Gathered(param) if is_short else local


def local_part(
    value: torch.Tensor, like: "DTensor", placements: Sequence[object] = ()
) -> torch.Tensor:
    """This rank's part of a DTensor or a whole tensor, if it were placed on the mesh of `like`.

    The placements are those of `like` unless they are given.
    """
    mesh, tensor = like.device_mesh, torch.distributed.tensor
    if not is_dtensor(value):
        value = tensor.DTensor.from_local(value, mesh, [tensor.Replicate()] * mesh.ndim)
    if value.placements != (placements := tuple(placements) or like.placements):
        value = value.redistribute(mesh, placements)
    local = value.detach().to_local()
    return local.wait() if hasattr(local, "wait") else local


@dataclass(frozen=True)
class AllGather:
    """A `plan.sharding.Exchanger`. Each rank then adds up alike, so all get the same bits."""

    group: torch.distributed.ProcessGroup

    @classmethod
    def among(cls, shards: Sequence[LocalShard]) -> "AllGather":
        first, *others = shards
        ranks = torch.distributed.get_process_group_ranks
        for other in (x for x in others if ranks(x.group) != ranks(first.group)):
            raise ValueError(
                f"Parameters {first.param.label} and {other.param.label} are sharded over "
                "different ranks. Give each set of ranks its own optimizer."
            )
        return cls(first.group)

    def __call__(
        self, xp: ModuleType, *arrays: torch.Tensor, how: Sequence[Shard | str]
    ) -> torch.Tensor:
        ranks = self.group.size()
        sent = [_to_full_chunk(x, each, ranks) for x, each in zip(arrays, how, strict=True)]
        own = torch.cat(pieces := list(map(_as_bytes, sent)))
        everyone = own.new_empty(ranks, len(own))
        torch.distributed.all_gather(list(everyone), own, self.group)
        results = []
        for data, like, each in zip(
            everyone.split(list(map(len, pieces)), 1), sent, how, strict=True
        ):
            values = data.view(like.dtype)[:, : like.numel()].reshape(ranks, *like.shape)
            if isinstance(each, Shard):
                results.append(torch.cat(list(values), each.axis).narrow(each.axis, 0, each.total))
            else:
                fold = {"sum": torch.sum, "max": torch.amax, "min": torch.amin}[each]
                results.append(fold(values, 0).to(like.dtype))
        return torch.cat(list(map(_as_bytes, results)))


def _to_full_chunk(array: torch.Tensor, how: Shard | str, ranks: int) -> torch.Tensor:
    """The last shards may be short, or empty."""
    if not isinstance(how, Shard):
        return array
    missing = math.ceil(how.total / ranks) - how.length
    return torch.nn.functional.pad(array, (0, 0) * (-1 - how.axis) + (0, missing))


def _as_bytes(array: torch.Tensor) -> torch.Tensor:
    """Padded to a multiple of 8."""
    data = array.new_zeros(array.nbytes + -array.nbytes % 8, dtype=torch.int8)
    data.view(array.dtype)[: array.numel()] = array.reshape(-1)
    return data


def _shard_of(param: Parameter) -> tuple[Shard | None, torch.distributed.ProcessGroup]:
    mesh, placements = param.array.device_mesh, param.array.placements
    cut = [i for i, x in enumerate(placements) if not x.is_replicate() and mesh.size(i) > 1]
    if not cut:
        return None, mesh.get_group(0)
    if cut[1:] or type(placements[cut[0]]) is not torch.distributed.tensor.Shard:
        raise ValueError(
            f"Parameter {param.label} has the placements {placements}. optrules takes a tensor "
            "with a plain Shard on at most one dimension of its mesh, and Replicate on the others."
        )
    axis = placements[cut[0]].dim % len(param.shape) - len(param.shape)
    total, chunk = param.shape[axis], math.ceil(param.shape[axis] / mesh.size(cut[0]))
    start = min(chunk * mesh.get_local_rank(cut[0]), total)
    return Shard(axis, start, min(chunk, total - start), total), mesh.get_group(cut[0])
