"""A BERT-shaped encoder with a classifier head, in plain PyTensor. The sizes are MiniLM-L6's.

Names follow Hugging Face's, but a dense weight is (inputs, outputs), as in `x @ w`.
"""

from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt

WIDTH, HEADS, HIDDEN, VOCABULARY, POSITIONS = 384, 12, 1536, 30522, 512


class Encoder:
    """`loss` and `logits` are functions of `inputs`: token ids, their mask, and labels."""

    def __init__(self, layers: int = 6, classes: int = 8, batch: int = 8, length: int = 32) -> None:
        self.params: list[Any] = []
        self._rng, self._batch, self._length = np.random.default_rng(0), batch, length
        ids = pt.tensor("ids", dtype="int32", shape=(batch, length))
        mask = pt.tensor("mask", dtype="float32", shape=(batch, length))
        labels = pt.tensor("labels", dtype="int32", shape=(batch,))
        self.inputs = [ids, mask, labels]

        x = self._param("embeddings.word_embeddings.weight", VOCABULARY, WIDTH)[ids]
        x += self._param("embeddings.position_embeddings.weight", POSITIONS, WIDTH)[:length]
        x += self._param("embeddings.token_type_embeddings.weight", 2, WIDTH)[0]
        x = self._norm(x.reshape((batch * length, WIDTH)), "embeddings")
        for i in range(layers):
            x = self._layer(x, mask, f"encoder.layer.{i}")
        tokens = x.reshape((batch, length, WIDTH)) * mask[:, :, None]
        pooled = tokens.sum(1) / mask.sum(1, keepdims=True)
        self.logits = self._dense(pooled, "classifier", WIDTH, classes)
        self.loss = -pt.special.log_softmax(self.logits, axis=-1)[np.arange(batch), labels].mean()

    def _layer(self, x: Any, mask: Any, name: str) -> Any:
        def heads(part: str) -> Any:
            y = self._dense(x, f"{name}.attention.self.{part}", WIDTH, WIDTH)
            return y.reshape((self._batch, self._length, HEADS, WIDTH // HEADS)).transpose(
                0, 2, 1, 3
            )

        query, key, value = map(heads, ("query", "key", "value"))
        padding = (mask[:, None, None, :] - 1) * np.float32(1e9)
        scores = query @ key.transpose(0, 1, 3, 2) * np.float32((WIDTH // HEADS) ** -0.5) + padding
        y = (pt.special.softmax(scores, axis=-1) @ value).transpose(0, 2, 1, 3)
        y = y.reshape((self._batch * self._length, WIDTH))
        y = self._dense(y, f"{name}.attention.output.dense", WIDTH, WIDTH)
        x = self._norm(x + y, f"{name}.attention.output")
        y = self._dense(x, f"{name}.intermediate.dense", WIDTH, HIDDEN)
        y = np.float32(0.5) * y * (1 + pt.erf(y * np.float32(0.5**0.5)))
        return self._norm(
            x + self._dense(y, f"{name}.output.dense", HIDDEN, WIDTH), f"{name}.output"
        )

    def _dense(self, x: Any, name: str, inputs: int, outputs: int) -> Any:
        weight = self._param(f"{name}.weight", inputs, outputs)
        return x @ weight + self._param(f"{name}.bias", outputs, fill=0)

    def _norm(self, x: Any, name: str) -> Any:
        x = x - x.mean(-1, keepdims=True)
        x = x / pt.sqrt((x * x).mean(-1, keepdims=True) + np.float32(1e-12))
        gain = self._param(f"{name}.LayerNorm.weight", WIDTH, fill=1)
        return x * gain + self._param(f"{name}.LayerNorm.bias", WIDTH, fill=0)

    def _param(self, name: str, *shape: int, fill: float | None = None) -> Any:
        if fill is None:
            value = 0.02 * self._rng.standard_normal(shape, "float32")
        else:
            value = np.full(shape, fill, "float32")
        self.params.append(pytensor.shared(value, name, shape=shape, borrow=True))
        return self.params[-1]
