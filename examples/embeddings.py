"""Word embeddings by skip-gram (Mikolov et al., 2013). A step moves only the rows that it reads."""

import numpy as np
import pytensor
import pytensor.tensor as pt
from common import english, options, plot, weights

from optrules import adam, sparse_rows

WIDTH, BATCH, NEGATIVES, REACH = 32, 256, 5, 3

if __name__ == "__main__":
    args = options(__doc__, "embeddings.png", steps=5000)
    tokens = english().replace(".", " ").replace(",", " ").split()
    words, text, counts = np.unique(tokens, return_inverse=True, return_counts=True)

    rng = np.random.default_rng(0)
    vectors = weights(rng, "vectors", len(words), WIDTH, scale=0.1)
    contexts = weights(rng, "contexts", len(words), WIDTH, scale=0)
    # Each word comes with one true neighbour, and then with words drawn at random.
    word, others = pt.lvector("word"), pt.lmatrix("others")
    scores = (vectors[word][:, None] * contexts[others]).sum(axis=-1)
    loss = pt.softplus(-scores[:, 0]).mean() + NEGATIVES * pt.softplus(scores[:, 1:]).mean()

    rule = sparse_rows(adam(learning_rate=0.005), {vectors: word, contexts: others})
    step = pytensor.function([word, others], loss, updates=rule(loss, [vectors, contexts]))

    losses, odds = [], counts**0.75 / (counts**0.75).sum()
    for _ in range(args.steps):
        at = rng.integers(REACH, len(text) - REACH, BATCH)
        near = at + rng.choice([-1, 1], BATCH) * rng.integers(1, REACH + 1, BATCH)
        noise = rng.choice(len(words), (BATCH, NEGATIVES), p=odds)
        losses.append(float(step(text[at], np.column_stack([text[near], noise]))))
    print(
        f"{len(words)} words: loss {losses[0]:.2f} at first, {np.mean(losses[-20:]):.2f} at the end"
    )

    common = counts >= 10
    unit = vectors.get_value()[common]
    unit /= np.linalg.norm(unit, axis=1, keepdims=True)
    for query in ("tuple", "exception", "integer", "true"):
        nearest = np.argsort(-unit @ unit[list(words[common]).index(query)])[1:6]
        print(f"near {query}: {', '.join(words[common][nearest])}")
    plot(args.plot, {"sparse_rows(adam)": losses}, xlabel="step", ylabel="loss")
