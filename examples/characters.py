"""A recurrent character model that blows up with bare SGD, and trains when clipped and guarded."""

from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from common import cross_entropy, english, options, plot, weights

from optrules import clip, nan_guard, sgd

WIDTH, LENGTH, BATCH = 64, 32, 16


def train(rule: Any, text: np.ndarray, steps: int) -> list[float]:
    rng, letters = np.random.default_rng(0), int(text.max()) + 1
    embed = weights(rng, "embed", letters, WIDTH)
    read = weights(rng, "read", WIDTH, letters, scale=0.01)
    # ReLU units that start as the identity remember well, and overflow easily (Le et al., 2015).
    recur = pytensor.shared(np.eye(WIDTH, dtype="float32"), "recur")

    window = pt.lmatrix("window")  # Time by batch.
    states = pytensor.scan(
        lambda letter, state: pt.maximum(letter + state @ recur, 0),
        sequences=embed[window[:-1]],
        outputs_info=pt.zeros((BATCH, WIDTH), "float32"),
        return_updates=False,
    )
    loss = cross_entropy(states.reshape((-1, WIDTH)) @ read, window[1:].ravel())
    step = pytensor.function([window], loss, updates=rule(loss, [embed, recur, read]))

    starts = rng.integers(len(text) - LENGTH, size=(steps, BATCH))
    with np.errstate(all="ignore"):
        return [float(step(text[np.arange(LENGTH + 1)[:, None] + each])) for each in starts]


if __name__ == "__main__":
    args = options(__doc__, "characters.png", steps=1000)
    _, text = np.unique(list(english()), return_inverse=True)
    bare = sgd(learning_rate=0.3, momentum=0.9)
    curves = {}
    for name, rule in [("sgd", bare), ("clip(nan_guard(sgd))", clip(nan_guard(bare), 0.25))]:
        losses = curves[name] = train(rule, text, args.steps)
        if np.isfinite(losses[-1]):
            print(
                f"{name:<21} loss {losses[0]:.2f} at first, {np.mean(losses[-20:]):.2f} at the end"
            )
        else:
            print(f"{name:<21} blew up at step {np.argmin(np.isfinite(losses)) + 1}")
    plot(args.plot, curves, xlabel="step", ylabel="nats per character", ylim=(1, 6))
