"""FP8 layers under the compiler, checkpointing, a budget and the mock GPU, and in FLUX."""

import copy
import subprocess
import sys

import lowtide
import pytest
import torch
from harness import Tower, assert_identical, inside, peak_of, state_of
from lowtide._native import fp8 as native
from lowtide._torch import fp8_kernels
from torch import nn
from torch.utils.checkpoint import checkpoint

each_recipe = pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])


@pytest.fixture(autouse=True)
def fresh_compiler():
    yield
    torch.compiler.reset()


@pytest.fixture(params=["as it is", pytest.param("FP8 hardware", marks=pytest.mark.cpu)])
def engine(request, monkeypatch):
    """With FP8 hardware the compiler sees the quantizing. Here the CPU runs that code."""
    if request.param == "FP8 hardware":
        monkeypatch.setattr(fp8_kernels, "engine_of", lambda _: native.Engine("meta", None))
    # The caches know only the ops' names.
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield request.param


def stack(recipe=None, depth=16, width=512):
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(depth)))
    if recipe:
        lowtide.fp8.convert(model, recipe=recipe)
    return model


def gradients(model, loss):
    model.zero_grad()
    loss().backward()
    return torch.cat([it.grad.flatten() for it in model.parameters() if it.grad is not None])


@each_recipe
@pytest.mark.parametrize("autocast", [False, True])
def test_a_budget_replays_through_fp8_layers_to_the_same_bits(recipe, autocast):
    def step(block):
        model, x = Tower(depth=3), torch.randn(77, 64)
        model.blocks[1].requires_grad_(False)
        lowtide.fp8.convert(model, recipe=recipe, store_frozen=True)
        with block, torch.autocast(x.device.type, torch.bfloat16, enabled=autocast):
            model.train_on(x)
        return state_of(model)

    assert_identical(step)


@each_recipe
def test_a_budget_drops_codes_and_holds_its_limit_from_the_first_step(recipe):
    model, x = stack(recipe, depth=40, width=64), torch.randn(4096, 64)

    def step():
        model(x).sum().backward()

    limit = int(0.6 * peak_of(step))
    budget = lowtide.Budget(extra=limit)
    for _ in range(3):
        assert peak_of(inside(budget, step)) <= limit
        assert budget.last.recomputed_ops > 0


@each_recipe
@pytest.mark.parametrize(
    "run",
    [
        lambda model, x: checkpoint(model, x, use_reentrant=False),
        lambda model, x: checkpoint(model, x, use_reentrant=True),
        lambda model, x: lowtide.checkpoint(model, x),
    ],
)
def test_checkpointing_changes_no_bit(recipe, run):
    model, x = Tower(depth=2, dropout=0), torch.randn(13, 64, requires_grad=True)
    lowtide.fp8.convert(model, recipe=recipe)
    assert torch.equal(gradients(model, lambda: run(model, x)), gradients(model, lambda: model(x)))


@each_recipe
def test_one_graph_serves_every_length_with_stored_weights_and_autocast(recipe, engine):
    # The CPU's scaled matmul is made of ops that autocast would narrow.
    is_cast = engine != "FP8 hardware"
    model = stack(depth=3, width=72)
    model[1].requires_grad_(False)
    lowtide.fp8.convert(model, recipe=recipe, store_frozen=True)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (13, 77, 5):
        x = torch.randn(2, tokens, 72)
        stance = torch.compiler.set_stance("default" if tokens == 13 else "fail_on_recompile")
        with stance, torch.autocast(x.device.type, torch.bfloat16, enabled=is_cast):
            found = [gradients(model, lambda it=it, x=x: it(x).sum()) for it in (compiled, model)]
        assert torch.equal(*found)


def test_stored_weights_compile_under_a_default_device():
    model, x = stack(depth=2, width=72), torch.randn(13, 72)
    model[1].requires_grad_(False)
    lowtide.fp8.convert(model, store_frozen=True)
    with torch.device(x.device):
        assert torch.equal(torch.compile(model, fullgraph=True, backend="eager")(x), model(x))


def test_a_layer_runs_in_a_process_that_has_opened_no_budget():
    layer = "m = torch.nn.Linear(64, 64); lowtide.fp8.convert(m); m(m.weight).sum().backward()"
    subprocess.run([sys.executable, "-c", f"import lowtide, torch; {layer}"], check=True)


@pytest.mark.cpu
@each_recipe
@pytest.mark.parametrize("engine", ["FP8 hardware"], indirect=True)
@pytest.mark.parametrize("rows", [0, 1, 48])
def test_a_compiler_that_sees_the_quantizing_saves_only_the_inputs_codes(recipe, engine, rows):
    model, x, saved = stack(depth=3, width=64), torch.randn(64, rows).t(), []
    model[1].requires_grad_(False)
    lowtide.fp8.convert(model, recipe=recipe, store_frozen=True)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with torch.autograd.graph.saved_tensors_hooks(lambda it: saved.append(it) or it, lambda it: it):
        found = gradients(model, lambda: compiled(x).square().sum())
    assert torch.equal(found, gradients(model, lambda: model(x).square().sum()))
    weights = {it.data_ptr() for it in model.parameters()}
    made = [it for it in saved if it.data_ptr() not in weights and it.shape[1:] == (64,)]
    # The last is the output, which `square` saves.
    assert [it.nbytes for it in made] == [64 * rows, 64 * rows, 4 * 64 * rows]


@pytest.mark.cpu
@pytest.mark.slow
@each_recipe
@pytest.mark.parametrize("engine", ["FP8 hardware"], indirect=True)
def test_inductor_fuses_the_quantizing_to_the_same_values(recipe, engine):
    model, x = stack(recipe, depth=2, width=64), torch.randn(48, 64)
    compiled = torch.compile(model, fullgraph=True)
    found = [gradients(model, lambda it=it: it(x).square().mean()) for it in (compiled, model)]
    torch.testing.assert_close(*found)


def test_inductor_keeps_the_saving():
    plain, model, x = stack(), stack("rowwise"), torch.randn(2048, 512)
    compiled = torch.compile(model, fullgraph=True)
    found = [gradients(model, lambda it=it: it(x).square().mean()) for it in (compiled, model)]
    torch.testing.assert_close(*found)
    model.zero_grad()
    peaks = [peak_of(lambda it=it: it(x).square().mean().backward()) for it in (plain, compiled)]
    assert peaks[1] <= 0.55 * peaks[0]


def flux(device):
    diffusers = pytest.importorskip("diffusers")
    with torch.device(device):
        model = diffusers.FluxTransformer2DModel(
            in_channels=16,
            num_layers=1,
            num_single_layers=1,
            attention_head_dim=32,
            num_attention_heads=2,
            joint_attention_dim=72,
            pooled_projection_dim=24,
            axes_dims_rope=(8, 12, 12),
        )
        image, text, pooled = torch.randn(1, 9, 16), torch.randn(1, 13, 72), torch.randn(1, 24)
        inputs = image, text, pooled, torch.rand(1), torch.rand(9, 3), torch.zeros(13, 3)
    model.enable_gradient_checkpointing()
    return model, lambda model: (model(*inputs).sample - image).square().mean()


@each_recipe
def test_flux_passes_on_meta_with_every_layer_converted(recipe):
    model, loss = flux("meta")
    assert not lowtide.fp8.convert(model, recipe=recipe, only=lambda name, layer: True).skipped
    loss(model).backward()
    assert all(it.grad.shape == it.shape for it in model.parameters())


@pytest.mark.cpu
@each_recipe
def test_flux_trains_with_compiled_checkpointed_blocks(recipe):
    plain, loss = flux("cpu")
    model = copy.deepcopy(plain)
    lowtide.fp8.convert(model, recipe=recipe)
    # `benchmarks/fp8.py flux` does this with Inductor, which takes too long for a test.
    model.compile_repeated_blocks(fullgraph=True, backend="aot_eager")
    found, expected = (gradients(it, lambda it=it: loss(it)) for it in (model, plain))
    assert (found - expected).norm() < 0.15 * expected.norm()
    optimizer, first = torch.optim.AdamW(model.parameters(), 1e-3), loss(model).item()
    for _ in range(10):
        gradients(model, lambda: loss(model))
        optimizer.step()
    assert loss(model) < first / 2
