"""Five small training tasks on real data, each with a held-out loss to reach."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from sklearn.datasets import load_sample_images

sys.path.append(str(Path(__file__).parent.parent / "examples"))
from common import cross_entropy, digits, english

BATCH, CONTEXT = 64, 16


class Task:
    """`train` and `held_out` are tuples of arrays with a row for each case."""

    def __init__(self, train: Any, held_out: Any, target: float, batch: int = BATCH) -> None:
        self.train, self.held_out, self.target, self.batch = train, held_out, target, batch
        self.inputs = [pt.tensor(dtype=x.dtype, shape=(None, *x.shape[1:])) for x in train]
        self.params: list[Any] = []
        self.scales: list[float] = []
        self.loss: Any = None

    def weights(self, *shape: int, scale: float | None = None) -> Any:
        self.params.append(pytensor.shared(np.zeros(shape, "float32"), shape=shape))
        self.scales.append(shape[0] ** -0.5 if scale is None else scale)
        return self.params[-1]

    def dense(self, x: Any, inputs: int, outputs: int) -> Any:
        return x @ self.weights(inputs, outputs) + self.weights(outputs, scale=0)

    def start(self, rng: np.random.Generator) -> None:
        for p, scale in zip(self.params, self.scales, strict=True):
            p.set_value(scale * rng.standard_normal(p.type.shape, "float32"))

    def draw(self, rng: np.random.Generator) -> list[np.ndarray]:
        rows = rng.integers(len(self.train[0]), size=self.batch)
        return [x[rows] for x in self.train]


def _digits(target: float) -> Task:
    x, test_x, y, test_y = digits()
    return Task((x, y), (test_x, test_y), target)


def classifier() -> Task:
    """A 64-128-128-10 ReLU network on digits."""
    task = _digits(0.08)
    x, y = task.inputs
    hidden = pt.maximum(task.dense(pt.maximum(task.dense(x, 64, 128), 0), 128, 128), 0)
    task.loss = cross_entropy(task.dense(hidden, 128, 10), y)
    return task


def convex() -> Task:
    """Softmax regression on digits."""
    task = _digits(0.13)
    x, y = task.inputs
    task.loss = cross_entropy(task.dense(x, 64, 10), y)
    return task


def autoencoder() -> Task:
    """64-96-48-12-48-96-64 with tanh units, on grey 8×8 patches of scikit-learn's photographs."""
    grey = np.mean(load_sample_images().images, axis=-1)[:, :424] / 255
    patches = grey.reshape(2, 53, 8, 80, 8).swapaxes(2, 3).reshape(-1, 64).astype("float32")
    patches = np.random.default_rng(0).permutation((patches - patches.mean()) / patches.std())
    task = Task((patches[1000:],), (patches[:1000],), 0.036)
    x = code = task.inputs[0]
    for inputs, outputs in [(64, 96), (96, 48), (48, 12), (12, 48), (48, 96)]:
        code = pt.tanh(task.dense(code, inputs, outputs))
    task.loss = ((task.dense(code, 96, 64) - x) ** 2).mean()
    return task


def _text(target: float) -> tuple[Task, int]:
    """Rows of characters from the Python language reference. Its last tenth is held out."""
    letters, text = np.unique(list(english()), return_inverse=True)
    rows = np.lib.stride_tricks.sliding_window_view(text, CONTEXT + 1)
    cut = len(rows) * 9 // 10
    held_out = rows[np.linspace(cut + CONTEXT, len(rows) - 1, 128).astype(int)]
    return Task((rows[:cut],), (held_out,), target, batch=16), len(letters)


def recurrent() -> Task:
    """64 tanh units that predict each next character."""
    task, letters = _text(2.0)
    (text,) = task.inputs
    fed = task.weights(letters, 64, scale=0.3)[text.T[:-1]]
    hidden = pytensor.scan(
        lambda x, h, w: pt.tanh(x + h @ w),
        *(fed, pt.zeros_like(fed[0]), task.weights(64, 64)),
        return_updates=False,
    )
    task.loss = cross_entropy(task.dense(hidden.reshape((-1, 64)), 64, letters), text.T[1:].ravel())
    return task


def transformer() -> Task:
    """One block of width 32, with two heads, that predicts each next character."""
    (task, letters), width, heads = _text(2.1), 32, 2
    (text,) = task.inputs
    x = task.weights(letters, width, scale=0.3)[text[:, :-1]]
    x = (x + task.weights(CONTEXT, width, scale=0.3)).reshape((-1, width))

    def normed(x: Any) -> Any:
        return x / pt.sqrt((x**2).mean(axis=1, keepdims=True) + np.float32(1e-6))

    def split(x: Any) -> Any:
        return x.reshape((-1, CONTEXT, heads, width // heads)).swapaxes(1, 2)

    query, key, value = (split(normed(x) @ task.weights(width, width)) for _ in range(3))
    future = np.triu(np.full((CONTEXT, CONTEXT), -1e4, "float32"), 1)
    scores = query @ key.mT * np.float32((width // heads) ** -0.5) + future
    mixed = (pt.special.softmax(scores, axis=-1) @ value).swapaxes(1, 2).reshape((-1, width))
    x += mixed @ task.weights(width, width)
    x += task.dense(pt.maximum(task.dense(normed(x), width, 4 * width), 0), 4 * width, width)
    task.loss = cross_entropy(task.dense(normed(x), width, letters), text[:, 1:].ravel())
    return task


TASKS: dict[str, Callable[[], Task]] = {
    x.__name__: x for x in (classifier, autoencoder, recurrent, transformer, convex)
}
