"""The kernels and the state for a torch optimizer's groups, as they are at one time."""

import weakref
from collections.abc import Collection, Mapping, Sequence
from operator import attrgetter

import torch
from torch.nn.parameter import is_lazy

from optrules.arrays.array_step import array_step
from optrules.arrays.devices import backend_for
from optrules.arrays.partial_stepper import PartialStepper
from optrules.arrays.stepper import Stepper
from optrules.calling.rules import Rule
from optrules.records.record import record_of
from optrules.stacks.parameters import Parameter
from optrules.stacks.stack import resolve
from optrules.torch import conventions, flat_shards
from optrules.torch.dtensors import is_dtensor, local_for
from optrules.torch.local_steps import for_rows, for_shards, require_row_by_row
from optrules.torch.local_tensors import Local, SparseRows, has_sparse_rows
from optrules.torch.param_groups import GroupOptions
from optrules.torch.tensor_entries import parameter_entry
from optrules.torch.tensor_state import Slots, TensorState, with_own_buffers

_GRAD, _FORM = attrgetter("grad"), attrgetter("device", "dtype", "shape")


class Engine:
    """It steps the parameters that are not `frozen`, and knows nothing of the others' memory."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        rule: Rule[...],
        group_options: Mapping[Parameter, GroupOptions],
        params: list[Parameter],
        frozen: Sequence[Parameter],
        of_model: Slots,
        in_backward: bool,
    ) -> None:
        stack = resolve(rule, params, frozen)
        self.record = record = record_of(rule, stack, [])
        self.params, self._rule = stack.trained, rule
        self.tensors, self._frozen = [p.array for p in self.params], [p.array for p in frozen]
        self.places = {x: i for i, x in enumerate(self.tensors)}
        self._forms = list(map(_FORM, self.tensors))
        self._locals = {p: x for p in self.params if (x := _local_for(p))}
        self.sparse = {p.array: x for p, x in self._locals.items() if isinstance(x, SparseRows)}
        for table in self.sparse.values():
            require_row_by_row(rule, params, params[table.param.position])
        conventions.apply(stack, group_options)
        step, buffers = with_own_buffers(array_step(stack, params))
        needs_loss = step.losses["host"] in step.indices
        if in_backward and (needs_loss or flat_shards.spans_tensors(step.flow)):
            raise ValueError(
                f"{rule!r} needs the loss or all the gradients at once, as clip and "
                "nan_guard do, so it cannot step in_backward. clip_each and clip_value can."
            )
        flat_shards.refuse_flattened(rule, step.flow, self.tensors)
        slots = (x for x in step.store.slots.values() if x.cell in buffers)
        like = {x.cell for x in slots if x.param and x.start.shape == x.param.shape}
        step = for_rows(for_shards(step, buffers, self._locals, in_backward), self._locals)
        seen = [self._locals[p].param if p in self._locals else p for p in self.params]
        arrays = self._arrays()
        self._stepper = Stepper(rule, step, seen, arrays, backend_for(seen, arrays))
        self.state = TensorState(
            self._stepper, buffers, like, self._locals, optimizer.state, of_model
        )
        self._alone: dict[int | None, PartialStepper] = {}
        own = [parameter_entry(p, self._locals.get(p)) for p in params]
        record.add([*own, *self.state.entries()], stack)
        for base in (leaf.layers[-1] for leaf in stack.leaves):
            group, first = base.scope[: base.scope.rfind(".") + 1], group_options[base.chosen[0]]
            if record.rates[group] is not None:
                rate = first.options.get("learning_rate", record.rates[group])
                record.rates[group] = rate * first.rate_factor
        watch = flat_shards.watch_for_zero(optimizer, rule, step.flow)
        self._stop_watching = weakref.finalize(self, watch.remove) if watch else lambda: None

    def fits(self, state: Mapping[torch.Tensor, Slots]) -> bool:
        """`model.to(device)` keeps the parameters, but their state must follow them.

        The step itself notices a change in any other tensor that has state.
        """
        at_home = all(_FORM(self.tensors[i]) == self._forms[i] for i in (0, *self.state.waiting))
        has_room = all(rows.fits(x.grad) for x, rows in self.sparse.items())
        return at_home and has_room and all(is_frozen(x, state) for x in self._frozen)

    def misses_sparse_rows(self) -> bool:
        """Whether a gradient has turned sparse since this was made."""
        return any(has_sparse_rows(p.array.grad) and p not in self._locals for p in self.params)

    @property
    def is_sharded(self) -> bool:
        return len(self._locals) > len(self.sparse)

    def step(self, loss: object) -> None:
        self._stop_watching()
        grads, state = list(map(_GRAD, self.tensors)), self.state
        moves_absent = self._stepper.step.store.moves_absent
        if started := [i for i in state.waiting if moves_absent or grads[i] is not None]:
            for place in sorted(started):
                state.take_up_one(place)
            state.remember()
        state.cover_absent()
        for i, p in enumerate(self.params if self._locals else ()):
            grads[i] = self._local_gradient(p, grads[i])
        self._stepper.run(self._arrays(), grads, loss, None, {})
        for local in self._locals.values():
            local.finish()

    def step_one(self, place: int) -> None:
        """Step one tensor, as a part of the step that `step_rest` ends."""
        p, grad = self.params[place], self.tensors[place].grad
        self.state.take_up_one(place)  # The user's own hooks may have moved it.
        grad = self._local_gradient(p, grad)
        self._partial(place).run(self._array(p), grad)
        if p in self._locals:
            self._locals[p].finish()

    def step_rest(
        self, stepped: Collection[torch.Tensor], zeroed: Collection[torch.Tensor]
    ) -> None:
        """Step what `step_one` has not, and then the state of the whole model."""
        left = {i: x for i, x in enumerate(self.tensors) if x not in stepped}
        due = [i for i, x in left.items() if x.grad is not None or x in zeroed]
        if not stepped and not due:
            return
        for i in left if self._stepper.step.store.moves_absent else due:
            if (x := left[i]) in zeroed and x.grad is None and x not in self.sparse:
                x.grad = torch.zeros_like(x)
            self.step_one(i)
            x.grad = None
        self._partial(None).run(self._array(self.params[0]), None)

    def _partial(self, place: int | None) -> PartialStepper:
        if place not in self._alone:
            self._alone[place] = PartialStepper(
                self._rule, self._stepper, place, self._array(self.params[place or 0])
            )
        return self._alone[place]

    def _local_gradient(self, p: Parameter, grad: torch.Tensor | None) -> torch.Tensor | None:
        if p not in self._locals:
            return grad
        grad = grad if grad is None else self._locals[p].gradient(grad)
        self.state.hand_over(p)
        return grad

    def _arrays(self) -> list[torch.Tensor]:
        return list(map(self._array, self.params)) if self._locals else self.tensors

    def _array(self, p: Parameter) -> torch.Tensor:
        return self._locals[p].tensor() if p in self._locals else p.array


def _local_for(p: Parameter) -> Local | None:
    if is_dtensor(p.array):
        return local_for(p)
    return SparseRows(p) if has_sparse_rows(p.array.grad) else None


def is_frozen(tensor: torch.Tensor, state: Mapping[torch.Tensor, Slots]) -> bool:
    """One that has no memory yet counts too."""
    is_idle = not tensor.requires_grad or tensor.is_meta or is_lazy(tensor)
    return is_idle and tensor.grad is None and not state.get(tensor)
