"""FP8 on the mock GPU: the host side of PyTorch's CUDA ops checks each call. No value is real."""

import gc

import lowtide
import pytest
import torch
from torch import nn


def peak_of(step):
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(1, 64, 384), (77, 24, 24), (0, 64, 64), (13, 72, 1)])
def test_cuda_accepts_every_call(recipe, dtype, shape):
    rows, inputs, outputs = shape
    layer = nn.Linear(inputs, outputs, device="cuda", dtype=dtype)
    summary = lowtide.fp8.convert(layer, recipe=recipe, only=lambda name, layer: True)
    assert ("scaled matmul" in str(summary)) == (torch.cuda.get_device_capability() >= (8, 9))
    x = torch.empty(inputs, rows, device="cuda", dtype=dtype).t().requires_grad_()
    layer(x).sum().backward()
    assert (x.grad.shape, layer.weight.grad.dtype) == (x.shape, dtype)


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_fp8_layers_save_memory_and_a_budget_holds_through_them(recipe):
    with torch.device("cuda"):
        model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(64)))
        x = torch.empty(32768, 512)

    def step():
        model(x).square().mean().backward()
        model.zero_grad()

    step()
    plain = peak_of(step)
    lowtide.fp8.convert(model, recipe=recipe)
    quantized = peak_of(step)
    assert quantized < 0.35 * plain
    budget = lowtide.Budget(extra=0.6 * quantized)
    for _ in range(3):
        assert peak_of(budget_step(budget, step)) <= 0.6 * quantized


def budget_step(budget, step):
    def inside():
        with budget:
            step()

    return inside


def test_a_lossy_budget_quantizes_and_holds():
    with torch.device("cuda"):
        layers = [(nn.Linear(4096, 4096), nn.GELU()) for _ in range(12)]
        model, x = nn.Sequential(*(it for pair in layers for it in pair)), torch.empty(16384, 4096)

    def step():
        model(x).square().mean().backward()
        model.zero_grad()

    limit = int(0.45 * peak_of(step))
    budget = lowtide.Budget(extra=limit, lossy="fp8")
    for _ in range(3):
        assert peak_of(budget_step(budget, step)) <= limit
        assert budget.last.rounded_bytes > 0
