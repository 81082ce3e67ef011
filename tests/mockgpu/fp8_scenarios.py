"""FP8 on the mock GPU: the host side of PyTorch's CUDA ops checks each call. No value is real."""

import ctypes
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


def layers_of(recipe, count, width, is_stored=False):
    with torch.device("cuda"):
        layers = nn.ModuleList(nn.Linear(width, width) for _ in range(count)).bfloat16()
    lowtide.fp8.convert(layers.requires_grad_(not is_stored), recipe=recipe, store_frozen=True)
    return layers


# Without the products, on a card that has FP8 ones and on one that has not.
@pytest.mark.parametrize(
    ("recipe", "case", "width", "with_fp8", "without"),
    [
        ("tensorwise", "plain", 128, 16, 34),
        ("tensorwise", "plain", 4096, 21, 39),  # A large reduction begins with a memset.
        ("tensorwise", "stored", 128, 11, 23),
        ("tensorwise", "shared", 128, 18, 36),
        ("rowwise", "plain", 128, 30, 48),
        ("rowwise", "plain", 4096, 32, 50),
        ("rowwise", "stored", 128, 13, 25),
        ("rowwise", "shared", 128, 32, 50),
    ],
)
def test_a_layer_takes_few_launches_and_never_waits(recipe, case, width, with_fp8, without):
    mock = ctypes.CDLL(None)
    earlier, layer = layers_of(recipe, 2, width, case == "stored")
    for _ in range(2):
        leaf = torch.empty(width, width, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        x = leaf * 2 if case == "shared" else leaf
        inputs = [x, *(it for it in layer.parameters() if it.requires_grad)]
        earlier(x)
        launches, waits = mock.mock_launches(), mock.mock_waits()
        torch.autograd.grad(layer(x), inputs, leaf.detach())
    found = mock.mock_launches() - launches - (2 if case == "stored" else 3)
    assert found == (with_fp8 if torch.cuda.get_device_capability() >= (8, 9) else without)
    assert mock.mock_waits() == waits


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_layers_that_read_one_input_save_its_codes_and_nothing_else(recipe, is_compiled):
    def run(x):
        return sum(layer(x).sum() for layer in layers)

    layers = layers_of(recipe, 3, 512)
    run = torch.compile(run, fullgraph=True, backend="aot_eager") if is_compiled else run
    x = torch.empty(4096, 512, device="cuda", dtype=torch.bfloat16, requires_grad=True) * 2
    run(x * 2)
    gc.collect()
    before = torch.cuda.memory_allocated()
    loss = run(x)
    scales = 4 * len(x) if recipe == "rowwise" else 512
    assert torch.cuda.memory_allocated() - before == x.numel() + scales + 512
    assert loss.requires_grad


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
