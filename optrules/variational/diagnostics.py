"""R-hat and effective sample sizes (Vehtari et al., 2021), for thousands of columns at once.

ArviZ has them too, but takes a millisecond for each. Draws are by chain, draw and column.
"""

from typing import NamedTuple

import numpy as np
from scipy import fft

_COLUMNS_AT_ONCE = 256


class Diagnostics(NamedTuple):
    """For each column. `size` is the least of the effective sample sizes of the bulk and tails."""

    r_hat: np.ndarray
    size: np.ndarray
    sd_error: np.ndarray  # As a share of the SD.


def diagnose(unconstrained: np.ndarray, values: np.ndarray) -> Diagnostics:
    """The SDs are those of `values`, which may have other columns."""
    with np.errstate(all="ignore"):
        r_hat, size = np.hstack([_of_ranks(x) for x in _in_blocks(unconstrained)])
        return Diagnostics(r_hat, size, np.hstack([_sd_error(x) for x in _in_blocks(values)]))


def _in_blocks(draws: np.ndarray) -> list[np.ndarray]:
    return [
        draws[..., i : i + _COLUMNS_AT_ONCE] for i in range(0, draws.shape[2], _COLUMNS_AT_ONCE)
    ]


def _halves(draws: np.ndarray) -> np.ndarray:
    """By column, half of a chain, and draw."""
    length = draws.shape[1] // 2
    return draws[:, : 2 * length].transpose(2, 0, 1).reshape(draws.shape[2], -1, length).copy()


def _of_ranks(draws: np.ndarray) -> np.ndarray:
    halves = _halves(draws)
    order = halves.reshape(len(halves), -1).argsort(axis=1)
    ranks = np.empty(order.shape, "float32")
    np.put_along_axis(ranks, order, np.linspace(0, 1, order.shape[1]), axis=1)
    ranks = ranks.reshape(halves.shape)
    r_hat = np.maximum(_r_hat(ranks), _r_hat(abs(ranks - 0.5)))
    return np.array([r_hat, np.min([_size(x) for x in (ranks, ranks < 0.05, ranks > 0.95)], 0)])


def _sd_error(draws: np.ndarray) -> np.ndarray:
    halves = _halves(draws)
    squares = (halves - halves.mean(axis=(1, 2), keepdims=True)) ** 2
    squares /= squares.mean(axis=(1, 2), keepdims=True)
    return np.nan_to_num(squares.std(axis=(1, 2)) / _size(squares) ** 0.5 / 2)


def _r_hat(halves: np.ndarray) -> np.ndarray:
    within, between = halves.var(axis=2, ddof=1).mean(axis=1), halves.mean(axis=2).var(1, ddof=1)
    return np.sqrt(1 - 1 / halves.shape[2] + between / within)


def _size(halves: np.ndarray) -> np.ndarray:
    """The autocorrelations are summed in pairs, while those are positive and fall (Geyer, 1992)."""
    halves, (_, count, length) = halves.astype("float32"), halves.shape
    means, padded = halves.mean(axis=2, keepdims=True), fft.next_fast_len(2 * length, real=True)
    power = (abs(fft.rfft(halves - means, padded)) ** 2).mean(axis=1)
    covariances = fft.irfft(power, padded)[:, : length // 2 * 2] / length
    between = means.var(axis=1, ddof=1)
    correlations = (covariances + between) / (covariances[:, :1] + between)
    pairs = np.minimum.accumulate(correlations[:, ::2] + correlations[:, 1::2], axis=1)
    return count * length / np.maximum(2 * np.maximum(pairs, 0).sum(axis=1) - 1, 0.5)
