"""Fine-tunes BERT with Hugging Face's `Trainer` in the least memory, and then with torch's AdamW.

The task is to tell what a dictionary definition is about. data/definitions.txt credits the data.
"""

import argparse
import lzma
import multiprocessing
import resource
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import transformers
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer

import optrules.torch

RATE, BATCH, LENGTH, HELD_OUT = 1e-4, 8, 24, 320


def peak_bytes() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else 1024 * peak


def examples(name: str) -> list[dict[str, object]]:
    text = lzma.decompress((Path(__file__).parent / "data/definitions.tsv.xz").read_bytes())
    topics, texts = zip(*(line.split("\t") for line in text.decode().splitlines()), strict=True)
    tokenize, labels = AutoTokenizer.from_pretrained(name), sorted(set(topics))
    options = {"padding": "max_length", "truncation": True, "max_length": LENGTH}
    pairs = zip(texts, topics, strict=True)
    return [{**tokenize(x, **options), "labels": labels.index(topic)} for x, topic in pairs]


def fine_tune(name: str, steps: int, is_lean: bool) -> str:
    transformers.logging.set_verbosity_error()
    transformers.set_seed(0)
    data = examples(name)
    before = peak_bytes()
    model = AutoModelForSequenceClassification.from_pretrained(
        name,
        num_labels=len({x["labels"] for x in data}),
        dtype=torch.bfloat16 if is_lean else torch.float32,
    )
    if is_lean:
        rule = optrules.low_precision(optrules.adamw, bits=8)
        optimizer = optrules.torch.Optimizer(rule, model.parameters(), lr=RATE, in_backward=True)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr=RATE, fused=True)
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=BATCH,
            max_grad_norm=0,  # A global clip would need all the gradients at once.
            save_strategy="no",
            use_cpu=True,
        )
        trainer = Trainer(
            model, arguments, train_dataset=data[HELD_OUT:], optimizers=(optimizer, None)
        )
        trainer.train()
        scores, labels, _ = trainer.predict(data[:HELD_OUT])
    used, accuracy = peak_bytes() - before, (scores.argmax(1) == labels).mean()
    each = used / model.num_parameters()
    return (
        f"{used / 1e6:5.0f} MB at the peak, {each:4.1f} bytes a parameter, accuracy {accuracy:.1%}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="google-bert/bert-base-uncased")
    parser.add_argument("--steps", type=int, default=100)
    args, lines = parser.parse_args(), []
    for label, is_lean in [("optrules, leanest", True), ("torch.optim.AdamW", False)]:
        # A process for each, since a peak cannot be reset.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            lines.append(
                f"{label}: {pool.submit(fine_tune, args.model, args.steps, is_lean).result()}"
            )
    print(*lines, sep="\n")
