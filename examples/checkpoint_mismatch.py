"""`torch.utils.checkpoint` raises about a tensor's metadata: an audit names the line and the cause.

The module memoises a tensor, so the second run of its forward takes another branch.
"""

import functools
import linecache
from collections.abc import Callable

import lowtide
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import CheckpointError, checkpoint


class Sampler(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.summary, self.head = nn.Linear(32, 32), nn.Linear(32, 4)
        self.kept = None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rounds = 4
        if self.kept is None:
            self.kept, rounds = torch.tanh(self.summary(x)), 1
        draws = self.kept[:, None].expand(16, 24, 32).float()  # Often blamed, and innocent.
        for _ in range(rounds):
            draws = F.gumbel_softmax(draws, tau=0.7)
        return self.head(draws.square().mean(1))


def step(wrap: Callable[..., torch.Tensor]) -> torch.Tensor:
    torch.manual_seed(0)
    model = Sampler()
    with torch.autocast("cpu", torch.bfloat16):
        y = wrap(model, torch.randn(16, 32, requires_grad=True))
    y.float().square().mean().backward()
    return model.summary.weight.grad


torch_checkpoint = functools.partial(checkpoint, use_reentrant=False)
try:
    step(torch_checkpoint)
except CheckpointError as error:
    print("torch.utils.checkpoint:", *str(error).splitlines()[:3], "...", sep="\n  ")
else:
    raise AssertionError("torch.utils.checkpoint should have raised")

try:
    with lowtide.audit() as audit:
        step(torch_checkpoint)
except CheckpointError as error:
    assert "cached state" in str(error)
(finding,) = audit.findings
path, _, line = finding.location.rpartition(":")
assert finding.cause == "cached-state" and "self.summary(x)" in linecache.getline(path, int(line))

assert torch.equal(step(lowtide.checkpoint), step(lambda model, x: model(x)))
print("lowtide.checkpoint: the gradient is that of the plain step, bit for bit")
