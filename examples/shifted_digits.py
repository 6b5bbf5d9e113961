"""Digits with 2 added to every pixel: plain SGD fails, and `mean_normalize` does not."""

import numpy as np
import pytensor
from common import Network, digits, options, plot

from optrules import mean_normalize, sgd

if __name__ == "__main__":
    args = options(__doc__, "shifted_digits.png", epochs=30)
    train_x, test_x, train_y, test_y = digits()
    curves = {}
    for name in ("sgd", "mean_normalize(sgd)"):
        network, rule = Network(), sgd(learning_rate=0.1)
        if name != "sgd":
            rule = mean_normalize(rule, network.layers)
        predict = pytensor.function([network.x], network.scores.argmax(axis=1))
        curves[name] = [
            np.mean(predict(test_x + 2) == test_y)
            for _ in network.epochs(rule, train_x + 2, train_y, args.epochs)
        ]
        print(
            f"{name:<20} held-out accuracy {curves[name][-1]:.1%}, at best {max(curves[name]):.1%}"
        )
    plot(args.plot, curves, xlabel="epoch", ylabel="held-out accuracy", ylim=(0, 1))
