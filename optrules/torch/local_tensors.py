"""Parameters that the kernels cannot step as they are, and what they step in their place."""

import math
from dataclasses import replace

import torch

from optrules.stacks.parameters import Parameter


class Local:
    """Stands between one parameter and the kernels. `param` has the shape that they see."""

    def __init__(self, param: Parameter, shape: tuple[int, ...]) -> None:
        self.whole, self.param = param.array, replace(param, shape=shape)

    def tensor(self) -> torch.Tensor:
        """What the kernels step."""
        raise NotImplementedError

    def gradient(self, grad: torch.Tensor) -> torch.Tensor:
        """The kernels' gradient. It is called once in a step, before `tensor`."""
        raise NotImplementedError

    def working_copy(self, state: torch.Tensor) -> torch.Tensor:
        """What the kernels step in place of state that is like the parameter."""
        return state

    def finish(self) -> None:
        """Called after the kernels."""

    def shown(self, state: torch.Tensor) -> torch.Tensor:
        """State that is like the parameter, as `optimizer.state` has it."""
        return state


class SparseRows(Local):
    """Copies of the rows that have a gradient, padded with zeros to a fixed number."""

    def __init__(self, param: Parameter) -> None:
        self._capacity = 2 ** math.ceil(math.log2(max(_rows_in(param.array.grad), 64)))
        super().__init__(param, (self._capacity, *param.shape[1:]))
        self._rows = torch.zeros(0, dtype=torch.int64, device=self.whole.device)
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []

    def fits(self, grad: torch.Tensor | None) -> bool:
        return grad is None or (grad.is_sparse and _rows_in(grad) <= self._capacity)

    def gradient(self, grad: torch.Tensor) -> torch.Tensor:
        grad = grad.coalesce()
        (self._rows,) = grad.indices()
        return self._padded(grad.values())

    def tensor(self) -> torch.Tensor:
        self._rows_of_table = self._padded(self.whole.detach()[self._rows])
        return self._rows_of_table

    def working_copy(self, state: torch.Tensor) -> torch.Tensor:
        self._copies.append((state, self._padded(state[self._rows])))
        return self._copies[-1][1]

    def finish(self) -> None:
        for table, rows in [(self.whole.detach(), self._rows_of_table), *self._copies]:
            table.index_copy_(0, self._rows, rows[: len(self._rows)])
        self._copies, self._rows = [], self._rows[:0]

    def _padded(self, rows: torch.Tensor) -> torch.Tensor:
        padded = rows.new_zeros(self._capacity, *rows.shape[1:])
        padded[: len(rows)] = rows
        return padded


def has_sparse_rows(grad: torch.Tensor | None) -> bool:
    """As the gradient of `nn.Embedding(sparse=True)` has."""
    return grad is not None and grad.is_sparse and grad.sparse_dim() == 1


def _rows_in(grad: torch.Tensor | None) -> int:
    return 0 if grad is None else grad.coalesce().indices().shape[1]
