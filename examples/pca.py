"""A PCA loss needs 128 outputs at once, and only 64 samples fit."""

import lowtide
import torch

torch.manual_seed(0)
layers = [it for _ in range(12) for it in (torch.nn.Linear(32, 32), torch.nn.GELU())]
net, x = torch.nn.Sequential(*layers).double(), torch.randn(128, 64, 32, dtype=torch.double)


def encode(samples):
    return (samples + net(samples)).mean(1)


def gradient(outputs):
    z = outputs() - 0.1
    loss = (z @ torch.linalg.svd(z - z.mean(0), full_matrices=False).Vh[:4].T).abs().mean()
    return torch.cat([it.flatten() for it in torch.autograd.grad(loss, list(net.parameters()))])


def card():
    """Runs out of memory as a card would on which 64 samples just fit."""
    return lowtide.Budget(extra="30MiB", simulate_oom=True)


true = gradient(lambda: encode(x))

try:
    with card(), lowtide.keep():  # Inside `keep`, the step runs as in plain PyTorch.
        gradient(lambda: encode(x))
except torch.OutOfMemoryError:
    print("The whole batch: out of memory")
else:
    raise AssertionError("it fitted")

halves = x.chunk(2)
detached = gradient(lambda: torch.cat([encode(halves[0]).detach(), encode(halves[1])]))
print(f"The usual advice, to detach half: {(detached - true).norm() / true.norm():.0%} off")
assert (detached - true).norm() > 0.1 * true.norm()

with card():
    looped = gradient(lambda: torch.cat([encode(half) for half in halves]))
chunked = gradient(lambda: lowtide.chunked(encode, size=64)(x))
for name, found in [("Two forwards inside a Budget", looped), ("lowtide.chunked", chunked)]:
    print(f"{name}: {(found - true).norm() / true.norm():.0e} off")
    assert (found - true).norm() < 1e-9 * true.norm()
