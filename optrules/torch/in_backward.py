"""Steps each tensor as its gradient is finished, and notices a loop for which that is wrong."""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import NoReturn

import torch
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakTensorKeyDictionary

from optrules.cpu.allocator import return_free_memory
from optrules.torch.dtensors import is_dtensor, local_memory, placed_like
from optrules.torch.flat_shards import has_ranks

_MOST_BYTES_KEPT = 2**25
_ACCUMULATING = (
    "a second backward pass came before step(). To accumulate, wrap the rule in accumulate. Call "
    "step() after each pass, even one that failed. If that is not the cause, checkpoint with "
    "use_reentrant=False, and delete any in_backward optimizer that you are done with"
)
# Of two optimizers for one tensor, the newer one steps it.
_HANDLES = WeakTensorKeyDictionary()


class UsedGradient(torch.Tensor):
    """Stands in `p.grad` until `step()`, so that code which would change the gradient fails.

    It keeps the gradient's norm, which loops often log. Clipping passes while it changes nothing.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # noqa: SLF001
    size_of_gradient: torch.Tensor | None

    def __new__(cls, like: torch.Tensor, size: torch.Tensor | None) -> "UsedGradient":
        used = cls._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=like.device)
        used.size_of_gradient = size
        return used

    def __repr__(self) -> str:
        return f"<a gradient of shape {tuple(self.shape)} that has been used and freed>"

    @classmethod
    def __torch_dispatch__(
        cls,
        function: object,
        types: object,
        args: Sequence[torch.Tensor] = (),
        kwargs: Mapping[str, torch.dtype | None] | None = None,
    ) -> object:
        aten, (first, *rest) = torch.ops.aten, args
        if function is aten._foreach_norm.Scalar:  # noqa: SLF001
            return [_norm_of(x, *rest) for x in first]
        if function is aten._foreach_mul_.Tensor and rest[0] == 1:
            return None
        if isinstance(first, cls):
            if function is aten.linalg_vector_norm.default and rest in ([], [2]):
                if (size := first.size_of_gradient) is not None:
                    return size.to((kwargs or {}).get("dtype") or size.dtype, copy=True)
            elif function is aten.detach.default or (function is aten.mul_.Tensor and rest[0] == 1):
                return first
        if function in (aten.add_.Tensor, aten.add.Tensor):
            refuse(_ACCUMULATING)
        refuse(
            f"{function} came too late for a gradient that has been used and freed. To clip, wrap "
            "the rule in clip_each or clip_value. With Trainer, set max_grad_norm=0"
        )


def _norm_of(x: torch.Tensor, order: float = 2, dtype: torch.dtype | None = None) -> torch.Tensor:
    return torch.linalg.vector_norm(x, order, dtype=dtype)


def _stand_in(grad: torch.Tensor) -> torch.Tensor:
    """That of a DTensor is one too, as FSDP2 asserts before it accumulates."""
    own = local_memory(grad)
    used = UsedGradient(own, None if own.is_sparse else torch.linalg.vector_norm(own))
    return placed_like(used, grad) if is_dtensor(grad) else used


class BackwardHooks:
    """Calls the method `step_one(tensor, is_first)` after each tensor's gradient is finished.

    `stepped` has the tensors that it was called for since `finish`. `zeroed` has those that an
    ordinary step would now find with a gradient of zeros.
    """

    def __init__(self, step_one: Callable[[torch.Tensor, bool], None]) -> None:
        self.stepped: dict[torch.Tensor, torch.Tensor] = {}
        self.zeroed, self._had_gradients = set[torch.Tensor](), set[torch.Tensor]()
        self._step_one = weakref.WeakMethod(step_one)
        self._handles: dict[torch.Tensor, RemovableHandle] = {}
        self._freed_bytes = 0
        weakref.finalize(self, _remove, self._handles)

    def watch(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in (x for x in tensors if x.requires_grad and x not in self._handles):
            hook = partial(_call_hook, weakref.WeakMethod(self._hook))
            if tensor in _HANDLES:
                _HANDLES[tensor].remove()
            handle = tensor.register_post_accumulate_grad_hook(hook)
            _HANDLES[tensor] = self._handles[tensor] = handle

    def zero_grad(self, set_to_none: bool) -> None:
        if set_to_none:
            self._had_gradients.clear()
        self.zeroed = {x for x in self._had_gradients if x.requires_grad}

    def forget(self) -> None:
        """Clear the stand-ins."""
        for tensor in self.stepped:
            tensor.grad = None
        self.stepped = {}

    def finish(self) -> set[torch.Tensor]:
        """Clear the stand-ins, and return their tensors."""
        stepped = self.stepped
        self._had_gradients.update(stepped)
        is_whole = all(tensor.grad is used for tensor, used in stepped.items())
        self.forget()
        if not is_whole:
            refuse("a gradient was cleared or replaced between the backward pass and step()")
        return set(stepped)

    def _hook(self, tensor: torch.Tensor) -> None:
        if tensor in self.stepped:
            self.stepped = {}
            refuse(_ACCUMULATING)
        if has_ranks() and not is_dtensor(tensor):
            refuse(
                "one is not a DTensor, so the ranks may not have averaged its gradient yet, as "
                "under DistributedDataParallel. Use fully_shard on the whole model, or leave "
                "in_backward out"
            )
        if step_one := self._step_one():
            with torch.no_grad():
                step_one(tensor, not self.stepped)
                tensor.grad = self.stepped[tensor] = _stand_in(tensor.grad)
        self._freed_bytes += tensor.nbytes if tensor.is_cpu else 0
        if self._freed_bytes > _MOST_BYTES_KEPT:
            self._freed_bytes = 0
            return_free_memory()


def refuse(reason: str) -> NoReturn:
    raise RuntimeError(
        f"With in_backward=True, each tensor steps as soon as it has its gradient, but {reason}."
    )


@torch.compiler.disable
def _call_hook(method: weakref.WeakMethod, tensor: torch.Tensor) -> None:
    """A tensor must not keep its optimizer alive, and stepping."""
    if hook := method():
        hook(tensor)


def _remove(handles: dict[torch.Tensor, RemovableHandle]) -> None:
    for handle in handles.values():
        handle.remove()
