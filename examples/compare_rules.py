"""Trains one network on digits with each minibatch rule at its defaults, and plots the loss."""

from common import Network, digits, options, plot

import optrules

if __name__ == "__main__":
    args = options(__doc__, "compare_rules.png", epochs=30)
    x, _, y, _ = digits()
    curves = {}
    # Two need more than a loss, and rprop diverges on minibatches.
    for name in sorted(
        set(optrules.names()) - {"levenberg_marquardt", "natural_gradient", "rprop"}
    ):
        curves[name] = list(Network().epochs(optrules.get(name), x, y, args.epochs))
        print(f"{name:<16} loss {curves[name][-1]:.4f}", flush=True)
    plot(args.plot, curves, xlabel="epoch", ylabel="training loss", yscale="log")
