"""What a training function updates beside its rules' parameters and state."""

import json
from collections import Counter, OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.type import DenseTensorType

from optrules.calling.updates import Updates
from optrules.graph import Tensor
from optrules.graph.checks import is_finite
from optrules.graph.precision import as_update
from optrules.records.entries import Entry, InGenerator, InVariable, overwrite
from optrules.records.record import Record
from optrules.runs.finding import records

PREFIX = "model:"


def guarded(
    updates: Mapping[Tensor, Tensor],
    others: Mapping[Tensor, Tensor] | Iterable[tuple[Tensor, Tensor]],
) -> Updates:
    """Merge a rule's `updates` with `others`, which then stand still on a bad batch too.

    Use it for such things as batch norm's running statistics, with a rule that has `nan_guard`. A
    variable also keeps its value if the new one is not finite. Random generators always move on.
    """
    flags = [x for record in records(updates) for x in record.entries if x.flags_a_bad_batch]
    if not flags:
        raise ValueError("These updates have no guard. Wrap the rule in one, such as nan_guard.")
    good = pt.stack([updates[x.variable] <= 0 for x in flags if isinstance(x, InVariable)]).all()
    merged = OrderedDict(updates)
    for variable, value in dict(others).items():
        if variable in updates:
            raise ValueError(f"{variable} is updated by the rule too. Leave it out of one of them.")
        if isinstance(variable.type, DenseTensorType):
            value = variable.type.filter_variable(pt.as_tensor(value), allow_convert=True)
            value = as_update(variable, pt.switch(good & is_finite(value).all(), value, variable))
        merged[variable] = value
    return merged


def model_entries(function: object, found: list[Record]) -> dict[str, Entry]:
    """By name, or else by their order among those of their kind. Only a function has any."""
    inputs = getattr(getattr(function, "maker", None), "inputs", ())
    known = {getattr(x, "variable", None) for record in found for x in record.entries}
    updated = [
        (x.variable, cell)
        for x, cell in zip(inputs, getattr(function, "input_storage", ()), strict=False)
        if x.shared and x.update is not None and x.variable not in known
        if isinstance(x.variable.type, DenseTensorType | RandomType)
        if not getattr(x.variable.tag, "optrules_scratch", False)
    ]
    uses, numbers = Counter(x.name for x, _ in updated), Counter[str]()
    entries: dict[str, Entry] = {}
    for variable, cell in updated:
        is_random, name = isinstance(variable.type, RandomType), variable.name
        if not name or uses[name] > 1:
            name = name or ("random" if is_random else "tensor")
            numbers[name] += 1
            name = f"{name}#{numbers[name] - 1}"
        name, shape = PREFIX + name, np.shape(cell.storage[0])
        if is_random:
            in_jax = isinstance(cell.storage[0], dict)
            entries[name] = (
                _InJaxKey(name, None, cell) if in_jax else InGenerator(name, None, variable)
            )
        elif variable.dtype == "complex128":
            entries[name] = _InComplex(name, None, "float64", (2, *shape), None, variable)
        else:
            entries[name] = InVariable(name, None, variable.dtype, shape, None, variable)
    return entries


@dataclass(eq=False)
class _InComplex(Entry):
    """The real parts and then the imaginary ones, since safetensors has no complex128."""

    variable: Tensor

    def read(self) -> np.ndarray:
        value = self.variable.get_value(borrow=True)
        return np.array([value.real, value.imag], "float64")

    def write(self, value: np.ndarray) -> None:
        overwrite(self.variable, np.asarray(value[0] + 1j * value[1]))


@dataclass(eq=False)
class _InJaxKey(InGenerator):
    """JAX mode draws from a key that its function holds. `variable` is that function's cell."""

    def read(self) -> np.ndarray:
        return self.encoded({"jax_state": np.asarray(self.variable.storage[0]["jax_state"])})

    def write(self, value: np.ndarray) -> None:
        if key := json.loads(value.tobytes()).get("jax_state"):
            self.variable.storage[0] = self.variable.storage[0] | {"jax_state": np.uint32(key)}
