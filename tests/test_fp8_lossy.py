"""`Budget(..., lossy="fp8")`."""

import lowtide
import pytest
import torch
from harness import Tower, inside, peak_of
from lowtide._native import fp8 as native
from lowtide._torch import fp8_kernels
from torch import nn
from torch.nn import functional


def error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


def chain(width=200):
    """Nothing in it is cheap to recompute."""
    return nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(24)))


def compare(model, forward, share, steps=3, **options):
    """For each step at a share of the plain peak: its gradients' error, and its report."""

    def step():
        torch.manual_seed(1)
        model.zero_grad()
        losses.append(forward())
        if options:
            losses[-1].backward(**options)
        losses[-1].backward()

    def gradients():
        return torch.cat([it.grad.flatten().float() for it in model.parameters()])

    losses, results = [], []
    limit, expected = int(share * peak_of(step)), gradients()
    budget = lowtide.Budget(extra=limit, lossy="fp8")
    for _ in range(steps):
        model.zero_grad()
        assert peak_of(inside(budget, step)) <= limit
        assert losses[-1] == losses[0]
        results.append((error(gradients(), expected), budget.last))
    return results


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_holds_the_limit_with_close_gradients_and_says_what_it_quantized(dtype):
    # Quantizing a half-precision tensor saves less, so its product has to be dearer to lose.
    width = 800 // dtype.itemsize
    model, x = chain(width).to(dtype), torch.randn(1001, width, dtype=dtype)
    for distance, report in compare(model, lambda: model(x).sum(), 0.75):
        assert 0 < distance < 0.05
        assert report.rounded_bytes > 0
        assert "so the gradients are approximate" in repr(report)
        assert "aten.mm.default at" in repr(report).partition("quantized to FP8:")[2]


def test_it_recomputes_less_than_an_exact_budget():
    model, x = chain(), torch.randn(1001, 200)
    lossy = compare(model, lambda: model(x).sum(), 0.6)[-1][1]
    exact = lowtide.Budget(extra=lossy.limit_bytes)
    for _ in range(3):
        model.zero_grad()
        inside(exact, lambda: model(x).sum().backward())()
    assert lossy.recomputed_ops < exact.last.recomputed_ops / 2
    assert exact.last.rounded_bytes == 0
    assert "quantized" not in repr(exact.last)


def test_a_step_that_fits_stays_exact():
    model, x = Tower(depth=3), torch.randn(512, 64)
    for distance, report in compare(model, lambda: model(x), 2):
        assert (distance, report.rounded_bytes) == (0, 0)
        assert "nothing, so the gradients are exact" in repr(report)


@pytest.mark.parametrize(("share", "options"), [(0.3, {}), (0.6, {"retain_graph": True})])
def test_it_mixes_with_replays_and_a_second_backward(share, options):
    model, x = Tower(depth=16), torch.randn(1024, 64)
    assert all(it < 0.05 for it, _ in compare(model, lambda: model(x), share, **options))


def test_convolutions_and_batch_norm_are_quantized():
    layers = [(nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()) for _ in range(10)]
    model, x = nn.Sequential(*(it for each in layers for it in each)), torch.randn(8, 32, 24, 24)
    distance, report = compare(model, lambda: (model(x) - x).square().mean(), 0.5)[-1]
    assert 0 < distance < 0.1
    assert "aten.convolution.default" in repr(report)


class Opaque(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: functional.scaled_dot_product_attention(*[x.view(4, 4, 32, 256)] * 3),
        lambda x: x.log_softmax(1),
        lambda x: x.amax(1),
        lambda x: x**-1,
        lambda x: 1 / x,
        lambda x: x.tanh(),
        Opaque.apply,
    ],
)
def test_what_a_derivative_could_magnify_is_never_quantized(function):
    model, x = nn.ModuleList(nn.Linear(256, 256) for _ in range(16)), torch.randn(512, 256)
    model[:].requires_grad_(False)
    biases = nn.ParameterList(it.bias.requires_grad_() for it in model)
    for distance, report in compare(
        biases, lambda: sum(function(it(x)).sum() for it in model), 0.7
    ):
        assert (distance, report.rounded_bytes) == (0, 0)
        assert report.recomputed_ops > 0


@pytest.mark.cpu
@pytest.mark.parametrize("kind", ["cpu", "meta", "mps"])
@pytest.mark.parametrize("elements", [5, 512, 700])
def test_every_engine_gives_each_block_its_own_scale(kind, elements, monkeypatch):
    monkeypatch.setattr(fp8_kernels, "engine_of", lambda _: native.Engine(kind, None))
    x = (torch.rand(elements) + 1) * 1e6 ** (torch.arange(elements) // 256)
    sizes = elements, -(-elements // 256), 256
    packed = fp8_kernels.quantize_storage(x.untyped_storage(), x[:0], sizes)
    found = torch.empty(0).set_(fp8_kernels.restore_storage(packed, x[:0], sizes))
    torch.testing.assert_close(found, x, rtol=1 / 16, atol=0)


@pytest.mark.parametrize("lossy", [True, "int8", "FP8"])
def test_an_unknown_kind_of_loss_is_refused(lossy):
    with pytest.raises(ValueError, match='lossy must be "fp8" or None'):
        lowtide.Budget("1GiB", lossy=lossy)
