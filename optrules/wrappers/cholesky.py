"""The coordinates in which PyMC's full-rank Gaussian is standard normal, for `decorrelate`."""

import numpy as np
import pytensor.tensor as pt

from optrules.toolkit import Tensor, product


class FullRank:
    """x = mean + L·z, where `packed` holds L by rows, with its diagonal through a softplus.

    A step moves the mean by L·u, and makes L into L·(I + U). Gradients with respect to u and U are
    the natural gradients, up to that same map (Tan, 2021).
    """

    def __init__(self, mean: Tensor, packed: Tensor) -> None:
        self.mean, self.packed, self._size = mean, packed, mean.type.shape[0]
        rows, columns = np.tril_indices(self._size)
        self._places, self._on_diagonal = rows * self._size + columns, rows == columns
        self._factor = self._matrix(pt.switch(self._on_diagonal, _softplus(packed), packed))

    @classmethod
    def among(cls, params: list[Tensor], larger_than: int) -> "FullRank | None":
        found = {p.name: p for p in params if p.ndim == 1}
        if not found.keys() >= {"mu", "L_tril"}:
            return None
        (size,), (entries,) = found["mu"].type.shape, found["L_tril"].type.shape
        fits = entries == size * (size + 1) // 2 > larger_than
        return cls(found["mu"], found["L_tril"]) if fits else None

    def gradients(self, given: dict[Tensor, Tensor]) -> dict[Tensor, Tensor]:
        of_factor = given[self.packed] / pt.switch(self._on_diagonal, pt.sigmoid(self.packed), 1)
        return {
            self.mean: (self._factor * given[self.mean][:, None]).sum(axis=0),
            self.packed: self._entries(product(self._factor.T, self._matrix(of_factor))),
        }

    def steps(self, given: dict[Tensor, Tensor]) -> dict[Tensor, Tensor]:
        # All of a row's entries add up in one step, so each may do only its share.
        u = pt.clip(given[self.packed], -1, 1) / self._size
        change = self._entries(product(self._factor, self._matrix(u)))
        diagonal = _softplus(self.packed) * (1 + u)
        return {
            self.mean: (self._factor * given[self.mean]).sum(axis=1),
            self.packed: pt.switch(
                self._on_diagonal, diagonal + pt.log(-pt.expm1(-diagonal)) - self.packed, change
            ),
        }

    def _matrix(self, entries: Tensor) -> Tensor:
        places = np.zeros(self._size**2, "int64")
        places[self._places] = np.arange(self._places.size)
        square = pt.specify_shape(entries[places.reshape(self._size, -1)], (self._size,) * 2)
        return pt.switch(np.tri(self._size, dtype=bool), square, 0)

    def _entries(self, matrix: Tensor) -> Tensor:
        return pt.specify_shape(matrix.ravel()[self._places], self._places.shape)


def _softplus(x: Tensor) -> Tensor:
    return pt.maximum(x, 0) + pt.log1p(pt.exp(-abs(x)))
