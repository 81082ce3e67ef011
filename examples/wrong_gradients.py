"""The loss is right and the gradients are far too large: an audit names the op and repairs it.

The fault is planted in a CPU kernel, after the reports about Apple's MPS: past 2**15 indices, the
embedding's backward adds into a reused buffer without clearing it.
"""

import warnings

import lowtide
import torch
import torch.nn.functional as F
from torch import nn


def step(batch: int) -> tuple[float, torch.Tensor]:
    torch.manual_seed(0)
    embed, first, second = nn.Embedding(16, 16), nn.Linear(16, 16), nn.Linear(16, 16)
    ids = torch.randint(16, (batch, 4))
    x = embed(ids)
    x = x + first(x)
    x = x + second(x)
    loss = F.cross_entropy(x.flatten(0, 1), ids.roll(1, 1).flatten())
    loss.backward()
    return loss.item(), embed.weight.grad


def faulty_backward(gradient: torch.Tensor, indices: torch.Tensor, rows: int, *_) -> torch.Tensor:
    result = gradient.new_zeros(rows, gradient.shape[-1])
    is_float32 = gradient.dtype == torch.float32
    if is_float32 and indices.numel() > 2**15:
        result += leftovers.get(result.shape, 0)
    result.index_add_(0, indices.flatten(), gradient.flatten(0, -2))
    if is_float32:
        leftovers[result.shape] = 1000 * result
    return result


right_loss, right = step(8194)
leftovers: dict[torch.Size, torch.Tensor] = {}
library = torch.library.Library("aten", "IMPL")
with warnings.catch_warnings(action="ignore"):
    library.impl("embedding_dense_backward", faulty_backward, "CPU")

step(128)
with torch.autograd.set_detect_anomaly(True):
    loss, gradient = step(8194)
ratio = gradient.norm() / right.norm()
print(
    f"plain: the loss is right, anomaly mode is silent, and the gradient is {ratio:,.0f}x too large"
)
assert loss == right_loss and ratio > 500

step(128)
with lowtide.audit(repair=True) as audit:
    _, gradient = step(8194)
error = (gradient - right).norm() / right.norm()
print(f"audited and repaired: the gradient is within {error:.0e}")
(finding,) = audit.findings
assert (finding.kind, finding.op) == ("stale-memory", "aten.embedding_dense_backward.default")
assert "32,768" in finding.trigger and error < 1e-5
