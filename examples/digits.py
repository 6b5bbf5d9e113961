"""Trains a small network on scikit-learn's handwritten digits (Alpaydin and Kaynak, 1998)."""

import argparse
from pathlib import Path

import numpy as np
import pytensor
import pytensor.tensor as pt
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import optrules

BATCH = 32


def train(rule: optrules.Rule, epochs: int, checkpoint: Path | None) -> float:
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

    done = 0
    if checkpoint and checkpoint.exists():
        done = optrules.load(checkpoint, step).extra["epoch"]
        print(f"Resuming after epoch {done}")

    for epoch in range(done + 1, epochs + 1):
        # Seeded by the epoch, so that a resumed run sees the same batches.
        order = np.random.default_rng(epoch).permutation(len(train_y))
        batches = np.array_split(order, len(train_y) // BATCH)
        mean_loss = np.mean([step(train_x[batch], train_y[batch]) for batch in batches])
        accuracy = np.mean(predict(test_x) == test_y)
        if checkpoint:
            optrules.save(checkpoint, step, extra={"epoch": epoch})
        print(
            f"epoch {epoch:3}  loss {mean_loss:.4f}  held-out accuracy {accuracy:.1%}", flush=True
        )
    return np.mean(predict(test_x) == test_y)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--config", help="a YAML, TOML or JSON file, such as examples/digits.yaml")
    source.add_argument(
        "--rule",
        default="adam(learning_rate=0.003)",
        help=f"one of {', '.join(optrules.names())}, or a config expression such as "
        "'momentum(sgd(lr=0.05))'. One with no wrapper runs inside clip(nan_guard(...)).",
    )
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--checkpoint", type=Path, help="saved after each epoch, and resumed from")
    args = parser.parse_args()
    if args.epochs < 1:
        parser.error(f"--epochs must be at least 1, not {args.epochs}")
    try:
        rule = optrules.load_config(args.config) if args.config else optrules.from_config(args.rule)
        if optrules.to_config(rule)["name"] in optrules.names():
            rule = optrules.clip(optrules.nan_guard(rule), max_norm=5)
        accuracy = train(rule, args.epochs, args.checkpoint)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    print(f"Final held-out accuracy: {accuracy:.1%}")


if __name__ == "__main__":
    main()
