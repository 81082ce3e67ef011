"""The records of a long run of small ops take little memory, and alike calls are not confused."""

import subprocess
import sys

import pytest
import torch
from harness import MIB, through

LIMIT, OPS = 4 * MIB, 16_000
LOOP = f"""
import lowtide, torch

def resident(field):
    [line] = (it for it in open("/proc/self/status") if it.startswith(field))
    return 1024 * int(line.split()[1])

def train(ops):
    h = torch.ones(32, 32)
    with lowtide.Budget(extra={LIMIT}):
        for _ in range(ops // 4):
            h = h + 0.001 * torch.tanh(h @ weight)
        h.sum().backward()

weight = torch.randn(32, 32, requires_grad=True)
train(4 * 1024)
before = resident("VmRSS")
train({OPS})
print(resident("VmHWM") - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the kernel's meter from /proc")
def test_a_small_op_grows_the_process_less_than_it_plainly_does():
    """Here a plain step takes 2,900 bytes for each. Under a budget, 1,900 include its tensors."""
    growth = int(subprocess.check_output([sys.executable, "-c", LOOP], timeout=120))
    assert 500 < growth / OPS < 2500


def test_calls_that_differ_only_in_a_detail_are_replayed_as_they_were():
    def alike(x):
        counts = (x.detach() * 3).long()
        parts = [x[start:][:4] * 2 for start in (0, 1)]
        parts += [(counts * it).to(x.dtype)[:4] for it in (2**40, 2.0**40 + 0.5, 1, 1.0, True)]
        parts += [torch.copysign(x[:4], x[:4].abs() * it) for it in (0.0, -0.0)]
        parts += [x.view(2, 4).roll(1, [it])[0] for it in (0, 1)]
        parts += [torch.div(x[:4], 0.3, rounding_mode=it) for it in ("floor", "trunc")]
        return torch.stack([it.sin() * x[:4] for it in parts])

    through(alike, (8,))
