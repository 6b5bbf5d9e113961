"""An ordinary torch training loop, in which only the line that makes the optimizer is ours."""

import argparse

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import optrules
from optrules import adamw, clip, nan_guard

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=15)
epochs = parser.parse_args().epochs

# Handwritten digits (Alpaydin and Kaynak, 1998).
images, labels = load_digits(return_X_y=True)
images = (images / 16).astype("float32").reshape(-1, 1, 8, 8)
parts = train_test_split(images, labels, stratify=labels, random_state=0)
train_x, test_x, train_y, test_y = map(torch.tensor, parts)
train_x[0] = torch.nan  # One broken image, which would turn every weight to NaN.

torch.manual_seed(0)
model = nn.Sequential(nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Flatten(), nn.Linear(32 * 36, 10))
# In place of: torch.optim.AdamW(model.parameters(), lr=0.01)
optimizer = optrules.torch.Optimizer(clip(nan_guard(adamw)), model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, max(epochs, 1))

for epoch in range(1, epochs + 1):
    for batch in torch.randperm(len(train_y)).split(32):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(train_x[batch]), train_y[batch]).backward()
        optimizer.step()
    scheduler.step()
    print(f"epoch {epoch:3}  bad steps skipped so far: {optrules.metrics(optimizer)['skipped']}")

print(f"Final held-out accuracy: {(model(test_x).argmax(1) == test_y).float().mean():.1%}")
