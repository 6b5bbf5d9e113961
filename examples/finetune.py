"""Fine-tunes MiniLM-L6 to tell what a dictionary definition is about: an animal, a food and so on.

The encoder is frozen while the new classifier finds its feet, and is then released.

The model is sentence-transformers/all-MiniLM-L6-v2. data/definitions.txt credits the data.
"""

import argparse
import lzma
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pytensor
from encoder import Encoder
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Padding, Tokenizer, Truncation

import optrules
from optrules import accumulate, adam, clip, ema, freeze, nan_guard, scale_rate, weight_decay
from optrules.schedules import linear, warmup

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BATCH, LENGTH, HELD_OUT = 8, 32, 640


def definitions() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Token ids, their mask, and labels."""
    text = lzma.decompress((Path(__file__).parent / "data/definitions.tsv.xz").read_bytes())
    names, texts = zip(*(line.split("\t") for line in text.decode().splitlines()), strict=True)
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
    encoded = tokenizer.encode_batch(
        list(texts), padding=Padding(length=LENGTH), truncation=Truncation(max_length=LENGTH)
    )
    ids = np.array([x.ids for x in encoded], "int32")
    mask = np.array([x.attention_mask for x in encoded], "float32")
    return ids, mask, np.unique(names, return_inverse=True)[1].astype("int32")


def pretrained(layers: int) -> Encoder:
    model = Encoder(layers, batch=BATCH, length=LENGTH)
    weights = load_file(hf_hub_download(MODEL, "model.safetensors"))
    for p in (p for p in model.params if not p.name.startswith("classifier")):
        is_dense = p.name.startswith("encoder")  # torch holds those as (outputs, inputs).
        p.set_value(np.ascontiguousarray(weights[p.name].T if is_dense else weights[p.name]))
    return model


def recipe(steps: int, layers: int) -> Any:
    """AdamW with warm-up, layer-wise decay, clipping, accumulation, a guard and an average."""
    rate = warmup(linear(2e-4, 0, steps), steps // 10)
    decayed = weight_decay(adam(learning_rate=rate), 0.01, exclude=["*.bias", "*LayerNorm*"])
    factors = {f"encoder.layer.{i}.*": 0.8 ** (layers - 1 - i) for i in range(layers)}
    factors |= {"embeddings.*": 0.8**layers, "classifier.*": 20}
    return ema(nan_guard(accumulate(clip(scale_rate(decayed, factors)), 2)), 0.9)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=320, help="320 is one pass over the data")
    parser.add_argument("--frozen", type=int, default=40, help="batches before the release")
    parser.add_argument("--layers", type=int, default=6, choices=range(1, 7))
    parser.add_argument("--mode", default="JAX", help="NUMBA takes two minutes to compile")
    parser.add_argument("--checkpoint", type=Path, default=Path("finetune.safetensors"))
    args = parser.parse_args()
    pytensor.config.floatX = "float32"
    warnings.filterwarnings("ignore", "Explicitly requested dtype")  # JAX then has no float64.

    started = time.perf_counter()
    print(f"Loading {MODEL}", flush=True)
    data, model = definitions(), pretrained(args.layers)
    rule = recipe(max(args.batches // 2, 1), args.layers)

    def compiled(frozen: bool) -> Any:
        what = "the classifier" if frozen else f"all {len(model.params)} tensors"
        print(f"Compiling {what} in {args.mode} mode", flush=True)
        trained = freeze(rule, exclude="classifier.*") if frozen else rule
        updates = trained(model.loss, model.params)
        return pytensor.function(model.inputs, model.loss, updates=updates, mode=args.mode)

    done, resuming = 0, args.checkpoint.exists()
    step = compiled(frozen=args.frozen > 0 and not resuming)
    if resuming:
        done = optrules.load(args.checkpoint, step).extra["batches"]
        print(f"Resuming after batch {done}. Remove {args.checkpoint} to start again.")
    losses = []
    for number in range(done + 1, args.batches + 1):
        rows = HELD_OUT + (BATCH * number + np.arange(BATCH)) % (len(data[0]) - HELD_OUT)
        losses.append(float(step(*(x[rows] for x in data))))
        if number % 20 == 0 or number in (done + 1, args.batches):
            rate, seconds = optrules.metrics(step)["learning_rate"], time.perf_counter() - started
            print(
                f"batch {number:3}/{args.batches}  loss {np.mean(losses[-20:]):.3f}  "
                f"rate {rate:.1e}  {seconds:.0f} s",
                flush=True,
            )
        if number == args.frozen and not resuming:
            # The schedule and the classifier go on. The encoder's tensors count their own steps.
            state, step = optrules.state_dict(step), compiled(frozen=False)
            optrules.load_state_dict(step, state, strict=False)
        if (resuming or number >= args.frozen) and (number % 80 == 0 or number == args.batches):
            optrules.save(args.checkpoint, step, extra={"batches": number})

    predict = pytensor.function(model.inputs[:2], model.logits.argmax(1), mode=args.mode)
    ids, mask, labels = (x[:HELD_OUT].reshape(-1, BATCH, *x.shape[1:]) for x in data)
    with optrules.averaged(step):
        predicted = np.array(list(map(predict, ids, mask)))
    print(f"Held-out accuracy: {np.mean(predicted == labels):.1%}, where chance is 12.5%")


if __name__ == "__main__":
    main()
