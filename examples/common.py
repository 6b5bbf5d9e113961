"""Data, a model and a plot that several examples share."""

import argparse
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split


def options(description: str | None, plot: str, **counts: int) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--plot", type=Path, default=Path(plot), help="default: %(default)s")
    for name, default in counts.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    args = parser.parse_args()
    for name in counts:
        if getattr(args, name) < 1:
            parser.error(f"--{name} must be at least 1")
    if not args.plot.parent.is_dir():
        parser.error(f"there is no folder {args.plot.parent} for --plot")
    return args


def digits() -> list[np.ndarray]:
    """Handwritten digits (Alpaydin and Kaynak, 1998): train x, test x, train y and test y."""
    images, labels = load_digits(return_X_y=True)
    return train_test_split(
        (images / 16).astype("float32"), labels, stratify=labels, random_state=0
    )


def english() -> str:
    """The Python language reference, by the Python Software Foundation, as `help` holds it."""
    paragraphs = dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))  # Many repeat.
    return re.sub(r"[^a-z.,]+", " ", " ".join(paragraphs).lower())


def weights(rng: np.random.Generator, name: str, *shape: int, scale: float | None = None) -> Any:
    scale = shape[0] ** -0.5 if scale is None else scale
    return pytensor.shared(scale * rng.standard_normal(shape, "float32"), name)


def cross_entropy(scores: Any, labels: Any) -> Any:
    return -pt.special.log_softmax(scores, axis=1)[pt.arange(labels.size), labels].mean()


class Network:
    """64-128-10 with ReLU units. `layers` has each layer's input, weights and biases."""

    def __init__(self) -> None:
        rng = np.random.default_rng(0)
        self.x, self.y = pt.fmatrix("x"), pt.lvector("y")
        w1, b1 = weights(rng, "w1", 64, 128), weights(rng, "b1", 128, scale=0)
        w2, b2 = weights(rng, "w2", 128, 10), weights(rng, "b2", 10, scale=0)
        hidden = pt.maximum(self.x @ w1 + b1, 0)
        self.scores = hidden @ w2 + b2
        self.loss = cross_entropy(self.scores, self.y)
        self.params, self.layers = [w1, b1, w2, b2], [(self.x, w1, b1), (hidden, w2, b2)]

    def epochs(self, rule: Any, x: np.ndarray, y: np.ndarray, count: int) -> Iterator[float]:
        """Train in batches of 32, and yield each epoch's mean loss."""
        updates, rng = rule(self.loss, self.params), np.random.default_rng(0)
        step = pytensor.function([self.x, self.y], self.loss, updates=updates)
        for _ in range(count):
            batches = np.array_split(rng.permutation(len(y)), len(y) // 32)
            yield float(np.mean([step(x[batch], y[batch]) for batch in batches]))


def plot(path: Path, curves: Mapping[str, Sequence[float]], **labels: Any) -> None:
    figure = Figure(figsize=(9, 6), layout="constrained")
    axes = figure.add_subplot(**labels)
    for i, (name, values) in enumerate(curves.items()):
        axes.plot(range(1, len(values) + 1), values, ["-", "--", ":"][i // 10 % 3], label=name)
    figure.legend(loc="outside right upper")
    figure.savefig(path)
    print(f"Wrote {path}")
