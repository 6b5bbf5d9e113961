"""The kernels and the state for a torch optimizer's groups, as they are at one time."""

import weakref
from collections.abc import Mapping, Sequence

import torch

from optrules.arrays.array_step import array_step
from optrules.arrays.devices import backend_for
from optrules.arrays.stepper import Stepper
from optrules.calling.rules import Rule
from optrules.records.record import record_of
from optrules.stacks.parameters import Parameter
from optrules.stacks.stack import resolve
from optrules.torch import conventions, shards
from optrules.torch.param_groups import GroupOptions
from optrules.torch.tensor_state import Slots, TensorState, parameter_entry, with_own_buffers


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
    ) -> None:
        stack = resolve(rule, params, frozen)
        self.record = record = record_of(rule, stack, [])
        conventions.apply(stack, group_options)
        step, buffers = with_own_buffers(array_step(stack, params))
        self.tensors, self._frozen = [p.array for p in stack.trained], [p.array for p in frozen]
        self._home = self.tensors[0].device, self.tensors[0].dtype
        shards.refuse_flattened(rule, step.flow, self.tensors)
        backend = backend_for(stack.trained, self.tensors)
        self._stepper = Stepper(rule, step, stack.trained, self.tensors, backend)
        self.state = TensorState(self._stepper, buffers, optimizer.state, of_model)
        self._stepper.compile()
        record.add([*map(parameter_entry, params), *self.state.entries()], stack)
        for base in (leaf.layers[-1] for leaf in stack.leaves):
            group, first = base.scope[: base.scope.rfind(".") + 1], group_options[base.chosen[0]]
            if record.rates[group] is not None:
                rate = first.options.get("learning_rate", record.rates[group])
                record.rates[group] = rate * first.rate_factor
        watch = shards.watch_for_zero(optimizer, rule, step.flow)
        self._stop_watching = weakref.finalize(self, watch.remove) if watch else lambda: None

    def fits(self, state: Mapping[torch.Tensor, Slots]) -> bool:
        """`model.to(device)` keeps the parameters, but their state must follow them."""
        at_home = self._home == (self.tensors[0].device, self.tensors[0].dtype)
        return at_home and all(is_frozen(x, state) for x in self._frozen)

    def step(self, loss: object) -> None:
        self._stop_watching()
        state, first, stream = self.state, self.tensors[0], None
        grads = [x.grad for x in self.tensors]
        moves_absent = self._stepper.step.store.moves_absent
        if started := [i for i in state.waiting if moves_absent or grads[i] is not None]:
            state.start(started)
        state.cover_absent()
        if first.is_cuda:
            stream = torch.cuda.current_stream(first.device).cuda_stream
        self._stepper.run(self.tensors, grads, loss, stream, {})


def is_frozen(tensor: torch.Tensor, state: Mapping[torch.Tensor, Slots]) -> bool:
    return not tensor.requires_grad and tensor.grad is None and not state.get(tensor)
