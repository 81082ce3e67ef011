"""The mock's own kernels against the CPU's, and the tools that it gives to tests."""

import copy
import os
import subprocess
import sys

import mockcuda
import pytest
import torch
from harness import Plain, outcome
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
# These tests say where each tensor lives.
pytestmark = pytest.mark.cpu


def results_and_gradients(module, x):
    x = x.clone().requires_grad_()
    results = tree_leaves(module(x))
    sum(it.sin().sum() for it in results).backward()
    return [it.cpu() for it in (*results, x.grad, *(it.grad for it in module.parameters()))]


MODULES = {
    "lstm": (lambda: nn.LSTM(6, 5, 2), (4, 3, 6)),
    "lstm without bias": (lambda: nn.LSTM(6, 5, bias=False), (4, 3, 6)),
    "gru": (lambda: nn.GRU(6, 5, 2), (4, 3, 6)),
    "convolution": (lambda: nn.Conv2d(4, 6, 3, stride=2), (2, 4, 9, 9)),
    "grouped": (lambda: nn.Conv2d(4, 6, 3, groups=2), (2, 4, 9, 9)),
    "dilated": (lambda: nn.Conv2d(4, 6, 3, dilation=2), (2, 4, 9, 9)),
    "volume": (lambda: nn.Conv3d(2, 3, 3), (2, 2, 5, 5, 5)),
    "depthwise": (lambda: nn.Conv2d(4, 8, 3, padding=1, groups=4), (2, 4, 9, 9)),
    "depthwise volume": (lambda: nn.Conv3d(2, 2, 3, groups=2), (2, 2, 5, 5, 5)),
    "transposed": (lambda: nn.ConvTranspose2d(4, 6, 3, 2, output_padding=1), (2, 4, 5, 5)),
    "transposed volume": (lambda: nn.ConvTranspose3d(2, 3, 2, 2), (2, 2, 3, 3, 3)),
    "batch norm": (lambda: nn.BatchNorm2d(4), (2, 4, 5, 5)),
    "frozen batch norm": (lambda: nn.BatchNorm2d(4).eval(), (2, 4, 5, 5)),
    "group norm": (lambda: nn.GroupNorm(2, 4), (2, 4, 5, 5)),
    "rms norm": (lambda: nn.RMSNorm(8), (2, 4, 8)),
    "log sigmoid": (nn.LogSigmoid, (2, 4)),
    "pooling": (lambda: nn.Sequential(nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(2)), (2, 4, 8, 8)),
    "transformer": (lambda: nn.TransformerEncoderLayer(32, 2, 64, dropout=0), (10, 2, 32)),
}


@pytest.mark.parametrize("name", MODULES)
def test_a_module_computes_what_it_does_on_the_cpu(name):
    make, shape = MODULES[name]
    module, x = make(), torch.randn(shape)
    found = results_and_gradients(copy.deepcopy(module).cuda(), x.cuda())
    torch.testing.assert_close(found, results_and_gradients(module, x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("includes_end", [False, True])
def test_bags_of_embeddings(mode, includes_end):
    def run(device):
        table = torch.arange(12.0, device=device).view(6, 2).sin().requires_grad_()
        indices, offsets = (torch.tensor(it, device=device) for it in ([1, 5, 0, 1, 3], [0, 3, 5]))
        options = {"mode": mode, "include_last_offset": includes_end, "padding_idx": 0}
        bags = functional.embedding_bag(indices, table, offsets, **options)
        bags.square().sum().backward()
        return bags.cpu(), table.grad.cpu()

    torch.testing.assert_close(run("cuda"), run("cpu"))


@pytest.mark.parametrize("backend", [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION])
def test_attention_drops_the_same_weights_in_backward(backend):
    q, k = torch.randn(2, 1, 2, 16, 16, dtype=torch.float16, device="cuda")
    v = torch.eye(16, dtype=torch.float16, device="cuda").repeat(1, 2, 1, 1).requires_grad_()
    with sdpa_kernel(backend):
        weights = functional.scaled_dot_product_attention(q, k, v, dropout_p=0.5, is_causal=True)
    weights.backward(v.detach())
    assert 0.15 < (weights != 0).float().mean() < 0.4
    torch.testing.assert_close(v.grad, weights.detach().mT)


@pytest.mark.parametrize("draw", [torch.rand, torch.randperm])
def test_draws_follow_the_devices_generator_alone(draw):
    on_cpu, on_device = torch.get_rng_state(), torch.cuda.get_rng_state()
    first, second = (draw(100, device="cuda") for _ in range(2))
    torch.cuda.set_rng_state(on_device)
    assert torch.equal(draw(100, device="cuda"), first)
    assert not torch.equal(first, second)
    assert torch.equal(torch.get_rng_state(), on_cpu)


def test_integer_products_are_exact_and_take_one_launch():
    a, b = (torch.randint(100, 128, it, dtype=torch.int8) for it in ((24, 4104), (4104, 8)))
    operands, out = (a.cuda(), b.cuda()), torch.zeros(24, 8, dtype=torch.int32, device="cuda")
    before = mockcuda.launches()
    torch._int_mm(*operands, out=out)
    assert mockcuda.launches() == before + 1
    assert torch.equal(out.cpu(), a.int() @ b.int())
    assert torch.equal(torch._int_mm(*operands), out)


def test_only_ops_that_need_a_value_wait():
    x, out = torch.arange(5.0, device="cuda"), torch.empty(0, device="cuda")
    before = mockcuda.waits()
    torch.cumsum(x[x.argsort(descending=True)], 0, out=out)
    assert mockcuda.waits() == before
    assert len(x[x > 0]) == 4
    assert mockcuda.waits() == before + 1
    assert out.tolist() == [4, 7, 9, 10, 10]


def test_a_planted_fault_lasts_for_its_block():
    x = torch.ones(3, device="cuda")
    with mockcuda.planted(aten.neg.default, lambda compute, x: compute(x) * 2):
        assert (-x).tolist() == [-2] * 3
    assert (-x).tolist() == [-1] * 3


def test_the_harness_allows_only_the_noise_that_plain_runs_show(monkeypatch):
    # On the mock, it otherwise allows none.
    monkeypatch.setattr("harness.ON_MOCK", False)
    x, noise = torch.ones(64), torch.Generator().manual_seed(0)

    def atomics(compute, x):
        return compute(x) + 1e-6 * torch.randn(64, generator=noise)

    def step(error):
        return x.cuda().neg() + error

    with torch.device("cuda"):
        with pytest.raises(AssertionError):
            Plain(step, 0).assert_matches(outcome(step, 1e-6))
        with mockcuda.planted(aten.neg.default, atomics):
            Plain(step, 0).assert_matches(outcome(step, 0))
            with pytest.raises(AssertionError):
                Plain(step, 0).assert_matches(outcome(step, 1e-4))


def test_a_capture_allows_draws_and_refuses_waits():
    x = torch.ones(100, device="cuda")
    with mockcuda.capturing():
        assert torch.cuda.is_current_stream_capturing()
        dropped = functional.dropout(x)
        with pytest.raises(RuntimeError, match="capturing"):
            torch.cuda.current_stream().synchronize()
    torch.cuda.synchronize()
    assert set(dropped.tolist()) == {0, 2}


def test_a_child_gets_values_and_starts_the_driver_only_when_it_asks():
    script = (
        "import mockcuda, torch; print(mockcuda.driver_calls());"
        "print(torch.arange(2**22, device='cuda').sum().item(), mockcuda.driver_calls() > 0);"
        "print(torch.cuda.memory_snapshot()[0]['is_expandable'])"
    )
    environment = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert printed.split() == ["0", str(sum(range(2**22))), "True", "True"]
