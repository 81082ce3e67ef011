"""One FP8 layer: its accuracy on every shape and engine, and what it saves."""

import copy
import importlib.util

import lowtide
import pytest
import torch
from harness import DEVICE, peak_of
from lowtide._native import fp8 as native
from lowtide._torch import fp8_kernels, fp8_ops
from torch import nn

RECIPES = ["tensorwise", "rowwise"]
# A function from `torch.randn` to the input, and the layer's output features.
CASES = {
    "aligned": (lambda randn: randn(256, 128), 192),
    "one row": (lambda randn: randn(1, 128), 192),
    "a vector": (lambda randn: randn(128), 192),
    "77 tokens": (lambda randn: randn(2, 77, 128), 192),
    "24 features": (lambda randn: randn(77, 24), 24),
    "one output": (lambda randn: randn(77, 72), 1),
    "one input": (lambda randn: randn(77, 1), 72),
    "transposed": (lambda randn: randn(128, 80).t(), 192),
    "a transposed row": (lambda randn: randn(128, 1).t(), 192),
    "permuted": (lambda randn: randn(13, 3, 128).transpose(0, 1), 192),
    "expanded": (lambda randn: randn(1, 128).expand(48, 128), 192),
    "rows 33 apart": (lambda randn: randn(32, 33)[:, 1:], 32),
    "every other": (lambda randn: randn(64, 256)[::2, ::2], 64),
}
each_recipe = pytest.mark.parametrize("recipe", RECIPES)


def converted(layer, recipe="tensorwise", **options):
    layer = copy.deepcopy(layer)
    lowtide.fp8.convert(layer, recipe=recipe, only=lambda name, layer: True, **options)
    return layer


def results(layer, x, grad):
    x = x.detach().requires_grad_()
    y = layer(x)
    return y, *torch.autograd.grad(y, [x, *layer.parameters()], grad.to(y.dtype))


def errors(found, expected):
    pairs = zip(found, expected, strict=True)
    return [((it.float() - right).norm() / right.norm()).item() for it, right in pairs]


def case(name):
    make, features = CASES[name]
    x = make(torch.randn)
    return nn.Linear(x.shape[-1], features), x, torch.randn(*x.shape[:-1], features)


@each_recipe
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_output_and_gradients_are_within_15_percent(recipe, name, dtype):
    layer, x, grad = case(name)
    found = results(converted(layer, recipe).to(dtype), x.to(dtype), grad)
    assert all(it.dtype == dtype for it in found)
    assert 1e-3 < max(errors(found, results(layer, x, grad))) < 0.15


@pytest.mark.cpu
@pytest.mark.skipif(not importlib.util.find_spec("torchao"), reason="torchao is not installed")
@each_recipe
@pytest.mark.parametrize("name", ["aligned", "one row", "77 tokens", "transposed", "expanded"])
def test_it_is_no_further_off_than_torchao(recipe, name):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config, totals = Float8LinearConfig.from_recipe_name(recipe), torch.zeros(2, 3)
    for _ in range(16):
        layer, x, grad = case(name)
        peers = (
            converted(layer, recipe),
            convert_to_float8_training(copy.deepcopy(layer), config=config),
        )
        expected = results(layer, x, grad)
        totals += torch.tensor([errors(results(it, x, grad), expected)[:3] for it in peers])
    # Tensorwise quantizes exactly as torchao does, and differs only in the order of its sums.
    assert (totals[0] <= totals[1] * 1.0001).all(), totals


@pytest.mark.cpu
@each_recipe
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("kind", ["meta", "mps"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_other_devices_quantize_as_the_cpu_does(recipe, name, kind, dtype, monkeypatch):
    if (recipe, kind, dtype) == ("rowwise", "meta", torch.bfloat16) and torch.__version__ < "2.16":
        pytest.skip("on the CPU, this scaled matmul has no row scales")
    layer, x, grad = case(name)
    layer, x = converted(layer, recipe).to(dtype), x.to(dtype)
    expected = [it.float() for it in results(layer, x, grad)]
    monkeypatch.setattr(fp8_kernels, "engine_of", lambda _: native.Engine(kind, None))
    assert max(errors(results(layer, x, grad), expected)) < (1e-5 if dtype.itemsize == 4 else 4e-3)


@each_recipe
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_meta_runs_three_scaled_matmuls_under_cudas_rules(recipe, name, dtype, monkeypatch):
    def checked(left, right, *scales, **options):
        pitches.append((left.stride(0), right.stride(1)))
        return scaled_mm(left, right, *scales, **options)

    scaled_mm, pitches = torch._scaled_mm, []
    monkeypatch.setattr(torch, "_scaled_mm", checked)
    with torch.device("meta"):
        layer, x, grad = case(name)
    found = results(converted(layer, recipe).to(dtype), x.to(dtype), grad)
    assert [it.shape for it in found] == [it.shape for it in results(layer, x, grad)]
    assert len(pitches) == 3
    assert all(pitch % 16 == 0 for pair in pitches for pitch in pair)


@each_recipe
@pytest.mark.parametrize("name", ["aligned", "24 features", "one output", "transposed"])
def test_a_layer_on_the_device_agrees_with_one_on_the_cpu(recipe, name):
    layer, x, grad = case(name)
    layer = converted(layer, recipe)
    found = [it.cpu() for it in results(layer, x, grad)]
    # Tensor cores add FP8 products with fewer bits than float32 has.
    assert max(errors(found, results(layer.cpu(), x.cpu(), grad.cpu()))) < 1e-3


@each_recipe
def test_backward_reads_a_weight_as_it_is_after_a_write_through_data(recipe):
    layer, x, grad = case("aligned")
    layer, x = converted(layer, recipe), x.detach().requires_grad_()
    (expected,) = torch.autograd.grad(layer(x), x, grad)
    y = layer(x)
    layer.weight.data.mul_(4)
    assert torch.equal(torch.autograd.grad(y, x, grad)[0], 4 * expected)


@pytest.mark.parametrize("bias_of", [lambda it: it[1:33], lambda it: it[::2], lambda it: it[:32]])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_scaled_matmul_gets_a_dense_aligned_bias_of_its_type(bias_of, dtype, monkeypatch):
    biases, scaled_mm = [], torch._scaled_mm
    monkeypatch.setattr(
        torch, "_scaled_mm", lambda *a, **k: biases.append(a[4]) or scaled_mm(*a, **k)
    )
    layer = converted(nn.Linear(64, 32, device="meta"))
    layer.bias = nn.Parameter(bias_of(torch.empty(64, device="meta", dtype=dtype)))
    layer(torch.empty(5, 64, device="meta", dtype=torch.bfloat16))
    (bias,) = biases
    assert (bias.dtype, bias.stride(), bias.storage_offset()) == (torch.bfloat16, (1,), 0)


@each_recipe
@pytest.mark.parametrize("device", [DEVICE, "meta"])
@pytest.mark.parametrize("shape", [(0, 64), (3, 0, 64)])
def test_no_rows_give_zero_gradients(recipe, device, shape):
    layer = converted(nn.Linear(64, 72, device=device), recipe)
    x, grad = torch.empty(shape, device=device), torch.empty(*shape[:-1], 72, device=device)
    found = results(layer, x, grad)
    assert [it.shape for it in found] == [grad.shape, shape, (72, 64), (72,)]
    assert device == "meta" or not any(it.any() for it in found)


@each_recipe
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_products_larger_than_a_tile_add_up(recipe, dtype):
    layer, x, grad = nn.Linear(1100, 70), torch.randn(4200, 1100), torch.randn(4200, 70)
    found = results(converted(layer, recipe).to(dtype), x.to(dtype), grad)
    assert max(errors(found, results(layer, x, grad))) < 0.07


def test_rowwise_keeps_tokens_of_very_different_sizes():
    layer, sizes = nn.Linear(64, 64, bias=False), torch.logspace(-6, 6, 50)[:, None]
    x, grad = torch.randn(50, 64) * sizes, torch.randn(50, 64) / sizes
    found, expected = (results(it, x, grad) for it in (converted(layer, "rowwise"), layer))
    assert max(errors(found[0], expected[0]) + errors(found[1], expected[1])) < 0.08
    assert errors(found, expected)[2] < 0.05


@each_recipe
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_an_overflow_in_the_gradient_reaches_a_grad_scaler(recipe, bad):
    layer, x, grad = case("77 tokens")
    grad[0, 3, 5] = bad
    assert not any(it.isfinite().all() for it in results(converted(layer, recipe), x, grad)[1:])


def saved_by(function):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda it: saved.append(it) or it, lambda it: it):
        return function(), saved


@pytest.mark.parametrize("x_trains", [False, True])
@pytest.mark.parametrize("weight_trains", [False, True])
def test_gradients_that_nobody_needs_cost_nothing(x_trains, weight_trains, monkeypatch):
    calls, scaled_mm = [], torch._scaled_mm
    layer = converted(nn.Linear(64, 80, device="meta"))
    layer.weight.requires_grad_(weight_trains)
    x = torch.empty(5, 64, device="meta", requires_grad=x_trains)
    y, saved = saved_by(lambda: layer(x))
    monkeypatch.setattr(torch, "_scaled_mm", lambda *a, **k: calls.append(1) or scaled_mm(*a, **k))
    y.sum().backward()
    assert len(calls) == x_trains + weight_trains
    assert [it.dtype for it in saved if it.shape == x.shape] == [torch.uint8] * weight_trains
    assert layer.bias.grad.shape == (80,)


def test_autograd_grad_computes_only_what_it_is_asked_for(monkeypatch):
    calls, multiply = [], fp8_ops.multiply
    monkeypatch.setattr(fp8_ops, "multiply", lambda *args: calls.append(1) or multiply(*args))
    model = converted(nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)))
    leaf = torch.randn(5, 64, requires_grad=True)
    hidden = model[0](leaf)
    loss, inputs = model[1](hidden).sum(), [leaf, hidden, model[0].weight, model[1].weight]
    expected = torch.autograd.grad(loss, inputs, retain_graph=True)
    for tensor, right, products in zip(inputs, expected, [2, 1, 2, 1], strict=True):
        calls.clear()
        assert torch.equal(torch.autograd.grad(loss, tensor, retain_graph=True)[0], right)
        assert len(calls) == products
    loss.backward(inputs=[model[0].weight])
    assert torch.equal(model[0].weight.grad, expected[2])


@pytest.mark.parametrize("assigns", [False, True])
def test_a_layer_sees_a_change_to_data_that_another_has_read(assigns):
    first, second = layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(2))
    lowtide.fp8.convert(layers)
    x, new = torch.randn(8, 64, requires_grad=True) * 2, torch.randn(8, 64)
    earlier = first(x)
    setattr(x, "data", new) if assigns else x.data.copy_(new)
    found, expected = second(x), second(new)
    assert torch.equal(found, expected) and earlier.requires_grad
    assert torch.equal(
        *(torch.autograd.grad(it.sum(), second.weight)[0] for it in (found, expected))
    )


@pytest.mark.parametrize("limit", ["1GiB", "min"])
def test_a_budget_changes_no_gradient_after_such_a_change(limit):
    layers, x = [converted(nn.Linear(64, 64)) for _ in range(3)], torch.randn(512, 64)

    def gradients():
        hidden = layers[0](x).sin()
        first = layers[1](hidden)
        hidden.data.mul_(3)
        loss = (first * layers[2](hidden)).sum()
        return torch.stack(torch.autograd.grad(loss, [it.weight for it in layers]))

    with lowtide.Budget(extra=limit):
        found = gradients()
    assert torch.equal(found, gradients())


def test_layers_that_read_one_activation_save_one_copy_until_it_changes():
    layers = [converted(nn.Linear(64, 64)) for _ in range(3)]
    x = torch.randn(2, 9, 64, requires_grad=True) * 2
    outputs = [layer(x) for layer in layers]
    assert len({id(y.grad_fn.next_functions[0][0].saved_tensors[0]) for y in outputs}) == 1
    assert torch.equal(layers[0](x.add_(1)), layers[0](x.detach()))


@each_recipe
def test_autocast_sets_the_output_type_and_gradients_keep_theirs(recipe):
    layer, x, grad = case("77 tokens")
    expected = results(layer, x, grad)
    with torch.autocast(DEVICE, torch.bfloat16):
        found = results(converted(layer, recipe), x, grad)
    assert [it.dtype for it in found] == [torch.bfloat16, *[torch.float32] * 3]
    assert max(errors(found, expected)) < 0.08


@each_recipe
def test_the_output_may_be_changed_in_place_and_doubles_work(recipe):
    layer, x, grad = case("77 tokens")
    model = nn.Sequential(layer, nn.SiLU(inplace=True))
    found = results(converted(model, recipe).double(), x.double(), grad)
    assert max(errors(found, results(model, x, grad))) < 0.08


def test_bad_input_and_second_derivatives_get_a_clear_error():
    layer = converted(nn.Linear(64, 64))
    for x in torch.ones(2, 63), torch.ones(2, 64, dtype=torch.long), torch.ones(()):
        with pytest.raises(RuntimeError, match=r"takes floats of shape \(\.\.\., 64\)"):
            layer(x)
    with pytest.raises(RuntimeError, match="its input is on meta"):
        layer(torch.ones(2, 64, device="meta"))
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(layer(torch.ones(2, 64)).sum(), layer.weight, create_graph=True)


@pytest.mark.cpu
def test_a_freed_weight_is_an_error_and_not_a_crash():
    layer = converted(nn.Linear(64, 64))
    layer.weight.untyped_storage().resize_(0)
    with pytest.raises((ValueError, RuntimeError), match=r"no data|storage"):
        layer(torch.ones(2, 64))


@each_recipe
def test_sixteen_layers_peak_at_about_half_of_float32(recipe):
    model, x = nn.Sequential(*(nn.Linear(512, 512) for _ in range(16))), torch.randn(2048, 512)
    plain, quantized = (
        peak_of(lambda it=it: it(x).square().mean().backward())
        for it in (copy.deepcopy(model), converted(model, recipe))
    )
    assert quantized <= 0.55 * plain
