"""`lowtide.checkpoint` gives the plain step's result where PyTorch's raises or is wrong."""

import contextlib
import functools
import random

import lowtide
import numpy as np
import pytest
import torch
from harness import MIB, Plain, Tower, inside, outcome, peak_of, replay_forced, state_of
from lowtide._torch import devices
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import checkpoint as torch_checkpoint

pytestmark = pytest.mark.usefixtures("small_workspaces")
CASES = {}


def case(step):
    """`step(wrap)` trains once, calling its region as `wrap(function, *args)`."""
    CASES[step.__name__] = step
    return step


def plainly(function, *args):
    return function(*args)


def rows(count=6, width=8):
    return torch.randn(count, width, requires_grad=True)


def trained(wrap, net, function=None, x=None):
    wrap(function or net, rows() if x is None else x).square().sum().backward()
    return state_of(net)


@case
def memoised_branch_with_autocast_and_gumbel(wrap):
    net, memo = nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 4)]), []

    def sample(x):
        if not memo:
            memo.append(torch.tanh(net[0](x)))
        tiled = memo[0][:, None].expand(6, 5, 8)
        return net[1]((functional.gumbel_softmax(tiled.float(), tau=0.7) * tiled).mean(1))

    x = rows()
    with torch.autocast(x.device.type, torch.bfloat16):
        y = wrap(sample, x)
    y.float().square().mean().backward()
    return state_of(net)


@case
def autocasts_weight_cache(wrap):
    net, h = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8)), rows()
    with torch.autocast(h.device.type, torch.bfloat16):
        with torch.no_grad():
            net(h)
        for _ in range(3):
            h = h + wrap(net, h)
    h.square().mean().backward()
    return state_of(net)


@case
def attention_backend_chosen_for_forward_only(wrap):
    layer, x = nn.Linear(16, 16), torch.randn(2, 2, 8, 16, requires_grad=True)
    with sdpa_kernel(SDPBackend.MATH):
        y = wrap(lambda t: functional.scaled_dot_product_attention(layer(t), t, t), x)
    y.sum().backward()
    return state_of(layer)


@case
def swapped_weights(wrap):
    outer = nn.Module()
    outer.net = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    outer.forward = lambda x: wrap(outer.net, x)
    fast = {name: (2 * it).detach().requires_grad_() for name, it in outer.named_parameters()}
    torch.func.functional_call(outer, fast, rows()).square().sum().backward()
    return [it.grad for it in fast.values()]


@case
def eval_before_backward(wrap):
    net = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5), nn.Linear(8, 8))
    y = wrap(net, rows())
    net.eval()
    y.square().sum().backward()
    return state_of(net)


@case
def compiled_code_that_sees_a_second_shape(wrap):
    torch._dynamo.reset()
    layer = nn.Linear(8, 8)
    compiled = torch.compile(lambda t: layer(t).sin().cumsum(0).tanh(), backend="aot_eager")
    sum(wrap(compiled, rows(count)).sum() for count in (3, 5)).backward()
    return state_of(layer)


@case
def buffers_and_hooks(wrap):
    spectral = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))
    net = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), spectral, nn.Tanh())
    centre, calls = torch.zeros(8), []
    net[0].register_forward_hook(lambda *_: calls.append(1))

    def function(x):
        h = net(x)
        result = torch.tanh(h - centre)
        centre.lerp_(h.detach().mean(0), 0.5)
        return result

    return trained(wrap, net, function), centre, calls


@case
def frozen_input(wrap):
    net = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    return trained(wrap, net, x=torch.randn(6, 8))


@case
def in_place_on_inputs(wrap):
    net = nn.Sequential(nn.Linear(8, 8), nn.LeakyReLU(0.3, inplace=True), nn.Linear(8, 8))
    return trained(wrap, net, lambda box: net[1:](box["h"].mul_(2)), {"h": net[0](rows())})


@case
def captured_tensor_changed_before_backward(wrap):
    layer, offset = nn.Linear(8, 8), torch.zeros(8)
    y = wrap(lambda t: (layer(t) + offset).sin(), rows())
    offset += 1
    y.sum().backward()
    return state_of(layer)


@case
def outputs_changed_in_place_between_regions(wrap):
    net, h = nn.Sequential(nn.Tanh(), nn.Linear(8, 8)), rows()
    for _ in range(3):
        h = wrap(net, h)
        h += 1
    h.sum().backward()
    return state_of(net)


@case
def sliding_cache(wrap):
    layer, past = nn.Linear(8, 16), [torch.randn(4, 8)]

    def attend(x):
        queries, keys = layer(x).chunk(2, -1)
        keys = torch.cat([past[0], keys])
        past[0] = keys.detach()[-4:]
        return (queries @ keys.T).softmax(-1) @ keys

    return trained(wrap, layer, attend), past


@case
def routing_that_drifts(wrap):
    net, nudge = nn.ModuleList(nn.Linear(8, 4 if i == 4 else 8) for i in range(5)), torch.zeros(4)

    def route(x):
        chances = net[4](x).softmax(-1)
        picks = (chances + nudge).argmax(-1)
        nudge.add_(0.01 * (len(x) / 4 - picks.bincount(minlength=4)).sign())
        y = torch.zeros_like(x)
        for expert in range(4):
            chosen = (picks == expert).nonzero()[:, 0]
            y = y.index_add(0, chosen, net[expert](x[chosen]))
        return y * chances.gather(1, picks[:, None])

    return trained(wrap, net, route, rows(256)), nudge


@case
def every_source_of_randomness(wrap):
    layer, own = nn.Linear(8, 8), torch.Generator(torch.get_default_device()).manual_seed(1)

    def noisy(x):
        h = functional.dropout(layer(x), 0.4) * torch.rand(6, 8, generator=own)
        h = h * torch.from_numpy(np.random.rand(6, 8) > 0.4).to(h.device)
        return functional.rrelu(h.roll(random.randrange(8), 1).sin(), training=True)

    return trained(wrap, layer, noisy)


@case
def nested_regions_and_double_backward(wrap):
    tower, x = Tower(4, 8), rows()

    def pair(first, h):
        return wrap(tower.blocks[first + 1], wrap(tower.blocks[first], h).sin())

    loss = wrap(pair, 2, wrap(pair, 0, x)).square().sum()
    (slope,) = torch.autograd.grad(loss, x, create_graph=True)
    (loss + slope.square().sum()).backward()
    return state_of(tower), x.grad


@case
def a_gradient_taken_inside_the_region(wrap):
    layer = nn.Linear(8, 8)
    slope = lambda x: torch.autograd.grad(layer(x).sin().prod(), x, create_graph=True)[0]  # noqa: E731
    return trained(wrap, layer, slope)


@case
def inside_and_around_torch_checkpoints(wrap):
    tower = Tower(3, 8)
    h = torch_checkpoint.checkpoint(wrap, tower.blocks[0], rows(), use_reentrant=True)
    h = torch_checkpoint.checkpoint(
        lambda t: wrap(tower.blocks[1], t.sin()).cos(), h, use_reentrant=False
    )
    inner = functools.partial(torch_checkpoint.checkpoint, tower.blocks[2], use_reentrant=False)
    return trained(wrap, tower, inner, h)


@pytest.mark.parametrize("setting", ["alone", "in a budget", "forced"])
@pytest.mark.parametrize("name", CASES)
def test_the_result_is_the_plain_steps(name, setting):
    plain = Plain(CASES[name], plainly)
    with contextlib.ExitStack() as stack:
        if setting == "forced":
            stack.enter_context(replay_forced())
        if setting != "alone":
            stack.enter_context(lowtide.Budget(extra="min" if setting == "forced" else "1GiB"))
        found = outcome(CASES[name], lowtide.checkpoint)
    plain.assert_matches(found)


def test_a_users_in_place_bug_is_still_an_error():
    net = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    y = lowtide.checkpoint(net, rows())
    with torch.no_grad():
        net[2].weight.mul_(0.5)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        lowtide.checkpoint(lambda t: net(t).sigmoid().add_(1).square(), rows()).sum().backward()


def convolutions():
    def stage():
        return nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(True))

    return [nn.Sequential(stage(), stage()) for _ in range(6)], torch.randn(8, 16, 32, 32)


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        gate = x.sigmoid()
        ctx.save_for_backward(x, gate)
        return x * gate

    @staticmethod
    def backward(ctx, grad):
        x, gate = ctx.saved_tensors
        return grad * gate * (1 + x * (1 - gate))


def custom_functions():
    layers = [(nn.Linear(64, 256), nn.Linear(256, 64)) for _ in range(6)]
    blocks = [lambda x, up=up, down=down: down(Swish.apply(up(x))) for up, down in layers]
    return blocks, torch.randn(2048, 64)


def attention():
    layers = [nn.TransformerEncoderLayer(64, 4, 256, batch_first=True) for _ in range(6)]
    return layers, torch.randn(8, 128, 64)


def accelerator_allowance(x, size):
    """An accelerator holds the checksums and, from the first of them on, their keys."""
    devices.require(x.device).prepare()
    return 0 if x.is_cpu else size


@pytest.mark.parametrize("in_budget", [False, True])
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    "build",
    [
        lambda: (list(Tower().blocks), torch.randn(2048, 64)),
        convolutions,
        attention,
        custom_functions,
    ],
    ids=["mlp", "convolutions", "attention", "custom functions"],
)
def test_it_saves_as_much_as_the_torch_checkpoint(build, nested, in_budget):
    blocks, x = build()

    def train(wrap):
        def run(some, h):
            return functools.reduce(lambda h, block: wrap(block, h), some, h)

        (
            wrap(run, blocks[3:], wrap(run, blocks[:3], x)) if nested else run(blocks, x)
        ).sum().backward()

    train(plainly)
    theirs = peak_of(
        lambda: train(functools.partial(torch_checkpoint.checkpoint, use_reentrant=False))
    )
    block = lowtide.Budget(extra="1GiB") if in_budget else contextlib.nullcontext()
    # Most of this is fused attention's log-sum-exp, which is kept.
    allowance = accelerator_allowance(x, 128 * 1024)
    assert peak_of(inside(block, train, lowtide.checkpoint)) <= theirs + allowance
    if in_budget and not nested:
        step = inside(lowtide.Budget(extra="min"), train, plainly)
        assert max(peak_of(step) for _ in range(2)) <= 1.02 * theirs


@pytest.mark.parametrize("writer", ["function", "hook"])
def test_what_backward_writes_unseen_is_there_at_its_next_look(writer):
    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            ctx.saved_tensors[0].data.mul_(2)
            return grad * ctx.saved_tensors[0]

    def region(x):
        if writer == "function":
            return Twice.apply(x.exp().sin())
        y = x.exp().sin().sin()
        node = y.grad_fn
        node.register_prehook(lambda _: (node._saved_self.data.mul_(2), None)[1])
        return y

    def step(wrap):
        x = rows(256, 256)
        return torch.autograd.grad(wrap(region, x).sum(), x)

    Plain(step, plainly).assert_matches(outcome(step, lowtide.checkpoint))


def test_weights_cast_by_autocast_are_dropped_too():
    tower, x = Tower(8, 256), torch.randn(64, 256)

    def train(wrap):
        with torch.autocast(x.device.type, torch.bfloat16):
            h = functools.reduce(lambda h, block: wrap(block, h), tower.blocks, x)
        h.repeat(1, 64).log_softmax(1).sum().backward()

    train(plainly)
    theirs = peak_of(
        lambda: train(functools.partial(torch_checkpoint.checkpoint, use_reentrant=False))
    )
    # It copies small inputs.
    allowance = x.nbytes + accelerator_allowance(x, 64 * 1024)
    assert peak_of(lambda: train(lowtide.checkpoint)) <= theirs + allowance


def test_each_op_of_a_region_is_replayed_at_most_once():
    tower = Tower(4)
    with lowtide.Budget(extra="1GiB") as budget:
        lowtide.checkpoint(tower, torch.randn(64, 64)).backward()
    assert 4 * 4 <= budget.last.recomputed_ops <= 4 * 9


def test_a_failed_backward_holds_nothing_and_the_next_works():
    tower, x = Tower(), torch.randn(2048, 64)
    with tower.blocks[2].register_full_backward_hook(lambda *_: 1 / 0):  # noqa: SIM117
        with pytest.raises(ZeroDivisionError):
            lowtide.checkpoint(tower, x).backward()
    with pytest.raises(RuntimeError, match="normalized_shape"):
        lowtide.checkpoint(tower, x[:, :3])
    assert peak_of(lambda: lowtide.checkpoint(tower.blocks[0], x).sum().backward()) < 12 * MIB


def test_torch_checkpoint_options_and_call_forms():
    x = rows()
    ignored = {"use_reentrant": True, "preserve_rng_state": False, "determinism_check": "none"}
    ignored |= {"debug": True, "early_stop": False, "respect_saved_tensors_hooks": True}
    assert torch.equal(lowtide.checkpoint(torch.sum, x, dim=1, **ignored), x.sum(1))
    assert torch.equal(lowtide.checkpoint(**ignored)(torch.sum)(x, dim=1), x.sum(1))
    assert lowtide.checkpoint(function=lambda debugged: debugged, debugged=3) == 3
    with torch.no_grad():
        assert not lowtide.checkpoint(torch.sin, x).requires_grad
    with pytest.raises(ValueError, match=r"(?s)context_fn.*help"):
        lowtide.checkpoint(torch.sin, x, context_fn=lambda: (None, None))
    with pytest.raises(TypeError, match="needs a function first, but got Tensor"):
        lowtide.checkpoint(x.sin())


def test_inside_compiled_code_it_defers_to_the_compiler():
    torch._dynamo.reset()
    function = lambda x: lowtide.checkpoint(lambda t: t.sin().exp(), x).sum()  # noqa: E731
    x = rows()
    torch.compile(function, backend="aot_eager", fullgraph=True)(x).backward()
    assert torch.allclose(x.grad, x.sin().exp() * x.cos())


def test_a_step_with_a_checkpoint_is_planned_and_the_region_is_still_dropped():
    tower, x = Tower(8), torch.randn(2048, 64)

    def step():
        torch.manual_seed(1)
        tower.zero_grad()
        inner = lowtide.checkpoint(nn.Sequential(*tower.blocks[:4]), x)
        nn.Sequential(*tower.blocks[4:])(inner).sum().backward()

    alone, expected = peak_of(step), [it.grad for it in tower.parameters()]
    roomy, tight = lowtide.Budget(extra="1GiB"), lowtide.Budget(extra=0.6 * alone)
    for budget, most in ((roomy, 1.05 * alone), (tight, 0.6 * alone)):
        for policy in ("not planned yet", "(planned)", "(planned)"):
            tower.zero_grad()
            assert peak_of(inside(budget, step)) <= most
            assert policy in repr(budget.last)
    assert 4 * 4 <= roomy.last.recomputed_ops < tight.last.recomputed_ops
    assert all(map(torch.equal, expected, (it.grad for it in tower.parameters())))
