"""Trains a small network on scikit-learn's handwritten digits (Alpaydin and Kaynak, 1998)."""

import argparse

import numpy as np
import pytensor
import pytensor.tensor as pt
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import optrules

BATCH = 32


def train(rule: optrules.Rule, epochs: int) -> float:
    """Returns the accuracy on a quarter of the data, which is held out."""
    images, labels = load_digits(return_X_y=True)
    train_x, test_x, train_y, test_y = train_test_split(
        (images / 16).astype("float32"), labels, stratify=labels, random_state=0
    )

    rng = np.random.default_rng(0)
    w1 = pytensor.shared(rng.standard_normal((64, 128), "float32") / 8, "w1")
    b1 = pytensor.shared(np.zeros(128, "float32"), "b1")
    w2 = pytensor.shared(rng.standard_normal((128, 10), "float32") / 11, "w2")
    b2 = pytensor.shared(np.zeros(10, "float32"), "b2")
    x, y = pt.fmatrix("x"), pt.lvector("y")
    scores = pt.tanh(x @ w1 + b1) @ w2 + b2
    loss = -pt.special.log_softmax(scores, axis=1)[pt.arange(y.size), y].mean()

    print(f"Compiling {rule}", flush=True)
    step = pytensor.function([x, y], loss, updates=rule(loss, [w1, b1, w2, b2]))
    predict = pytensor.function([x], scores.argmax(axis=1))

    for epoch in range(1, epochs + 1):
        batches = np.array_split(rng.permutation(len(train_y)), len(train_y) // BATCH)
        mean_loss = np.mean([step(train_x[batch], train_y[batch]) for batch in batches])
        accuracy = np.mean(predict(test_x) == test_y)
        print(
            f"epoch {epoch:3}  loss {mean_loss:.4f}  held-out accuracy {accuracy:.1%}", flush=True
        )
    return accuracy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rule",
        default="adam(learning_rate=0.003)",
        help=f"one of {', '.join(optrules.names())}, or a config expression such as "
        "'momentum(sgd(lr=0.05))'. One with no wrapper runs inside clip(nan_guard(...)).",
    )
    parser.add_argument("--epochs", type=int, default=40)
    args = parser.parse_args()
    if args.epochs < 1:
        parser.error(f"--epochs must be at least 1, not {args.epochs}")
    try:
        rule = optrules.from_config(args.rule)
    except ValueError as error:
        parser.error(str(error))
    if optrules.to_config(rule)["name"] in optrules.names():
        rule = optrules.clip(optrules.nan_guard(rule), max_norm=5)
    print(f"Final held-out accuracy: {train(rule, args.epochs):.1%}")


if __name__ == "__main__":
    main()
