"""Under 4 GiB is active but twice that is reserved. Will it run on a 4 GiB card?

No GPU is needed: the steps run on tensors that have no data.
"""

import functools

import lowtide
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

GIB = 2**30


def train(device, checkpoints=True):
    with device:
        layers = nn.ModuleList(
            nn.TransformerEncoderLayer(512, 8, 2048, batch_first=True) for _ in range(3)
        )
    optimizer = torch.optim.AdamW(layers.parameters())
    for length in range(700, 1501, 100):  # Batches sorted by length, as they often are.
        x = torch.randn(32, length, 512, device=device)
        for layer in layers:
            x = checkpoint(layer, x, use_reentrant=False) if checkpoints else layer(x)
        x.square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def show(title, result):
    active, reserved = result.peak_active / GIB, result.peak_reserved / GIB
    print(f"{title:<34}{active:5.2f} GiB active {reserved:5.2f} GiB reserved   fits: {result.fits}")


# The puzzle: with room to spare, the allocator keeps every segment that it has outgrown.
roomy = lowtide.estimate(train, capacity="80GiB")
show("checkpointed, on an 80 GiB card", roomy)
assert roomy.peak_active < 4 * GIB < 6 * GIB < roomy.peak_reserved

# The answer: when memory runs short it gives them back, so each capacity needs its own replay.
small = lowtide.estimate(train, capacity="4GiB")
show("checkpointed, on a 4 GiB card", small)
assert small.fits and small.peak_reserved <= 4 * GIB

# Without checkpoints it does not fit, but a budget would get lower than they do.
plain = lowtide.estimate(functools.partial(train, checkpoints=False), capacity="4GiB")
show("plain, on a 4 GiB card", plain)
print(f"the lowest budget is about {plain.floor_bytes / GIB:.2f} GiB")
assert not plain.fits and plain.floor_bytes < small.peak_active

# For the before-and-after graph, save `plain` and `small`, and give both to `lowtide report`.
