"""Rules on a character-level transformer, through the torch class, on one core.

Every run has the same model, batches and number of steps. The rules that have a rate try three.
Then the clear winners run again, with only as many steps as fit in 0.7 of AdamW's seconds.
"""

import argparse
import lzma
import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from operator import attrgetter
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
from torch import nn

import optrules

WIDTH, LAYERS, HEADS, LENGTH, BATCH = 256, 3, 4, 64, 24
WARMUP_SHARE, DECAY, SHORT = 0.1, 0.01, 0.7
DEFINITIONS = Path(__file__).parent.parent / "examples/data/definitions.tsv.xz"


def texts() -> tuple[torch.Tensor, torch.Tensor]:
    """The Python language reference and WordNet's definitions. One paragraph in 20 is held out."""
    paragraphs = "\n\n".join(topics.values()).split("\n\n")
    paragraphs += [
        x.split("\t")[1] for x in lzma.decompress(DEFINITIONS.read_bytes()).decode().splitlines()
    ]
    lines = list(dict.fromkeys(" ".join(x.split()) for x in paragraphs))
    parts = [[x for i, x in enumerate(lines) if i % 20], lines[::20]]
    train, held_out = (torch.tensor(list("\n".join(x).encode("ascii", "ignore"))) for x in parts)
    return train, held_out


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.first(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        seen = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(seen.transpose(1, 2).flatten(2))
        return x + self.down(nn.functional.gelu(self.up(self.second(x))))


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Parameter(0.02 * torch.randn(128, WIDTH))
        self.positions = nn.Parameter(0.02 * torch.randn(LENGTH, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 128))

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        """The loss of each row's characters after its first."""
        x = nn.functional.embedding(rows[:, :-1], self.tokens) + self.positions
        scores = self.head(self.blocks(x))
        return nn.functional.cross_entropy(scores.flatten(0, 1), rows[:, 1:].flatten())


def muon(rate: float, steps: int) -> Any:
    """With AdamW for the embeddings, the head and the vectors, as is usual."""
    options = {"learning_rate": rate, "weight_decay": DECAY}
    matrices = optrules.muon(input_axis=1, match_adam=True, **options)
    hidden = [f"blocks.*.{name}.weight" for name in ("qkv", "out", "up", "down")]
    return optrules.partition([(hidden, matrices)], optrules.adamw(beta2=0.95, **options))


def adamw(rate: float, steps: int) -> Any:
    return optrules.adamw(learning_rate=rate, beta2=0.95, weight_decay=DECAY)


def soap(rate: float, steps: int) -> Any:
    return optrules.soap(learning_rate=rate, weight_decay=DECAY)


def ademamix(rate: float, steps: int) -> Any:
    """Its slow average is shortened to suit the run, and grows in, as its paper advises."""
    alpha = optrules.schedules.linear(0, 5, steps)
    return optrules.ademamix(
        learning_rate=rate, beta2=0.95, beta3=0.99, alpha=alpha, weight_decay=DECAY
    )


def schedule_free(rate: float, steps: int) -> Any:
    warmup = round(WARMUP_SHARE * steps)
    return optrules.schedule_free_adamw(
        learning_rate=rate, beta2=0.95, weight_decay=DECAY, warmup_steps=warmup
    )


PEER = "pytorch-optimizer's SOAP"
# Each rule, and the rate from which its search starts or the rule whose best rate it takes.
RULES: dict[str, tuple[Callable[[float, int], Any] | None, float | str | None]] = {
    "adamw": (adamw, 1e-3),
    "low_precision(adamw)": (lambda *x: optrules.low_precision(adamw(*x)), "adamw"),
    "bits=8": (lambda *x: optrules.low_precision(adamw(*x), bits=8), "adamw"),
    "muon": (muon, 4e-3),
    "soap(max_size=256)": (lambda *x: soap(*x)(max_size=WIDTH), 2e-3),
    "soap": (soap, "soap(max_size=256)"),
    PEER: (None, "soap"),
    "schedule_free_adamw": (schedule_free, 2e-3),
    "ademamix": (ademamix, 1e-3),
    "prodigy": (lambda *_: optrules.prodigy, None),
}


class Result(NamedTuple):
    loss: float
    rate: float
    seconds: float
    in_the_optimizer: float


def trained(name: str, rate: float, steps: int, seed: int = 0) -> Result:
    """Seconds are the processor's, and leave out building the optimizer and the evaluation."""
    torch.manual_seed(seed)
    model, (text, held_out), (make, _) = Transformer(), texts(), RULES[name]
    if make is None:
        from pytorch_optimizer import SOAP

        optimizer = SOAP(model.parameters(), rate, weight_decay=DECAY, max_precondition_dim=2048)
    else:
        optimizer = optrules.torch.Optimizer(make(rate, steps), model.named_parameters())

    def warm_then_linear(k: int) -> float:
        return min((k + 1) / (WARMUP_SHARE * steps), (steps - k) / ((1 - WARMUP_SHARE) * steps))

    is_free = make is schedule_free
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, (lambda k: 1) if is_free else warm_then_linear
    )
    start, stepping = time.process_time(), 0.0
    for _ in range(steps):
        optimizer.zero_grad()
        firsts = torch.randint(len(text) - LENGTH, (BATCH, 1))
        model(text[firsts + torch.arange(LENGTH + 1)]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        stepping -= time.process_time()
        optimizer.step()
        stepping += time.process_time()
        scheduler.step()
    seconds = time.process_time() - start
    with optrules.averaged(optimizer) if is_free else nullcontext(), torch.no_grad():
        loss = model(held_out.unfold(0, LENGTH + 1, LENGTH)).item()
    print(
        f"{name}, rate {rate:g}, {steps} steps, seed {seed}: loss {loss:.4f}, {seconds:.0f} s, "
        f"of which {stepping:.1f} s in the optimizer",
        flush=True,
    )
    return Result(loss if math.isfinite(loss) else math.inf, rate, seconds, stepping)


def tuned(name: str, first: float, steps: int) -> Result:
    """The first rate, twice that, and then a further step in the better direction."""
    runs = [trained(name, rate, steps) for rate in (first, 2 * first)]
    return min(*runs, trained(name, first / 2 if runs[0] < runs[1] else 4 * first, steps))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=240)
    parser.add_argument("--seeds", type=int, help="only compare 8 bits with AdamW, on so many")
    steps, seeds = attrgetter("steps", "seeds")(parser.parse_args())
    torch.set_num_threads(1), optrules.set_num_threads(1)
    size = sum(p.numel() for p in Transformer().parameters())
    print(f"{size:,} parameters, {len(texts()[0]):,} characters")
    if seeds:
        for seed in range(seeds):
            full, narrow = (trained(name, 1e-3, steps, seed) for name in ("adamw", "bits=8"))
            print(f"Seed {seed}: 8 bits change the loss by {narrow.loss / full.loss - 1:+.2%}")
        return
    best: dict[str, Result] = {}
    for name, (_, start) in RULES.items():
        if isinstance(start, float):
            best[name] = tuned(name, start, steps)
        else:
            best[name] = trained(name, best[start].rate if start else 1.0, steps)
    target = best["adamw"]
    for name, run in best.items():
        if run.loss < 0.98 * target.loss and slowdown(run) < 1.6:
            trained(name, run.rate, int(SHORT * steps * slowdown(target) / slowdown(run)))


def slowdown(run: Result) -> float:
    """A step's time over the model's own, which cancels the machine's drift between runs."""
    return run.seconds / (run.seconds - run.in_the_optimizer)


if __name__ == "__main__":
    main()
