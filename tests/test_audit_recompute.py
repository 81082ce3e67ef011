"""An audit names the line at which a checkpoint's second run went another way, and the cause."""

import contextlib
import functools
import random

import lowtide
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from audit_faults import line_of, planted, scaled
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import (
    CheckpointError,
    checkpoint,
    create_selective_checkpoint_contexts,
)

pytestmark = [pytest.mark.cpu, pytest.mark.filterwarnings("ignore:None of the inputs")]
KEEP_PRODUCTS = functools.partial(
    create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default]
)
KINDS = {
    "non-reentrant": {"use_reentrant": False},
    "reentrant": {"use_reentrant": True},
    "selective": {"use_reentrant": False, "context_fn": KEEP_PRODUCTS},
}
BOTH = ["non-reentrant", "reentrant"]
CASES = []


def case(cause, kinds=BOTH):
    """Registers `step(options, layer, x)`, which returns the output and marks the line "here"."""

    def register(step):
        CASES.extend(pytest.param(step, cause, it, id=f"{step.__name__}-{it}") for it in kinds)
        return step

    return register


def run(step, kind):
    layer, x = nn.Linear(8, 8), torch.randn(6, 8, requires_grad=True)
    step(KINDS[kind], layer, x).float().square().sum().backward()


@case("cached-state")
def memoised(options, layer, x):
    memo = []

    def sample(x):
        if not memo:
            memo.append(layer(x).tanh())  # here
        tiled = memo[0][:, None].expand(6, 5, 8)
        return (F.gumbel_softmax(tiled.float()) * tiled).mean(1) + x

    with torch.autocast("cpu", torch.bfloat16):
        return checkpoint(sample, x, **options)


@case("cached-state")
def sliding_window(options, layer, x):
    past = [torch.randn(4, 8)]

    def attend(x):
        keys = torch.cat([past[0], layer(x)])  # here
        past[0] = keys.detach()[-4:]
        return (x @ keys.T).softmax(-1) @ keys

    return checkpoint(attend, x, **options)


@case("branch")
def switched_to_eval(options, layer, x):
    net = nn.Sequential(layer, nn.Dropout(), nn.Linear(8, 8))
    y = checkpoint(net, x, **options)  # here
    net.eval()
    return y


@case("branch")
def flag_flipped(options, layer, x):
    flags = [True]

    def block(x):
        if flags[0]:
            return layer(x).sin()  # here
        return layer(x).exp()

    y = checkpoint(block, x, **options)
    flags[0] = False
    return y


@case("branch", ["non-reentrant"])
def attention_backend(options, layer, x):
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x)  # here

    with sdpa_kernel(SDPBackend.MATH):
        return checkpoint(attend, layer(x)[None, None], **options)


@case("generator", list(KINDS))
def private_generator(options, layer, x):
    own = torch.Generator()
    return checkpoint(lambda x: layer(x) * torch.rand(8, generator=own), x, **options)  # here


@case("generator")
def not_rewound(options, layer, x):
    return checkpoint(F.dropout, layer(x), preserve_rng_state=False, **options)  # here


@case("generator")
def numpy_mask(options, layer, x):
    return checkpoint(lambda x: x * torch.from_numpy(np.random.rand(8)), x, **options)  # here


@case("generator")
def random_crop(options, layer, x):
    random.seed(1)

    def crop(x):
        window = x.narrow(1, random.randrange(7), 2)  # here
        return window.exp()

    return checkpoint(crop, x, **options)


@case("autocast", ["reentrant"])
def shared_weight_cast(options, layer, x):
    net = nn.Sequential(nn.Tanh(), layer)
    with torch.autocast("cpu", torch.bfloat16):
        for _ in range(2):
            x = x + checkpoint(net, x, **options)  # here
    return x


@case("autocast")
def autocast_chosen_inside(options, layer, x):
    enabled = [True]

    def block(x):
        with torch.autocast("cpu", torch.bfloat16, enabled=enabled.pop() if enabled else False):
            return layer(x).sin()  # here

    return checkpoint(block, x, **options)


@case("changed-input", list(KINDS))
def captured_tensor(options, layer, x):
    offset = torch.zeros(8)
    y = checkpoint(lambda x: (layer(x) + offset).sin(), x, **options)  # here
    offset += 1
    return y


@case("changed-input")
def captured_number(options, layer, x):
    for scale in (2.0, 3.0):
        x = checkpoint(lambda x: (x * scale).sin(), x, **options)  # noqa: B023  # here
    return x


@case("changed-input")
def weights_swapped(options, layer, x):
    class Outer(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[0], x, **options)  # here

    fast = {"0.weight": 2 * layer.weight, "0.bias": 2 * layer.bias}
    return torch.func.functional_call(Outer(layer), fast, x)


@case("side-effect")
def batch_norm(options, layer, x):
    return checkpoint(nn.Sequential(layer, nn.BatchNorm1d(8)), x, **options)  # here


@case("side-effect")
def drifting_router(options, layer, x):
    nudge = torch.zeros(8)

    def route(x):
        pick = (layer(x) + nudge).argmax(-1)  # here
        nudge.sub_(pick.bincount(minlength=8))
        return x[pick == pick[0]].sin()

    return checkpoint(route, x, **options)


@case("side-effect")
def in_place_on_input(options, layer, x):
    return checkpoint(nn.Sequential(nn.ELU(inplace=True), layer), x * 2, **options)  # here


@case("overwritten")
def saved_overwritten(options, layer, x):
    return checkpoint(lambda x: x.sigmoid().add_(1).square(), x, **options)  # here


@case("early-stop", ["non-reentrant"])
def filled_after_saving(options, layer, x):
    return checkpoint(lambda x: F.rrelu(x, training=True), x, **options)  # here


@case("frozen-inputs", ["reentrant"])
def frozen_input(options, layer, x):
    return x + checkpoint(layer, x.detach(), **options)  # here


@pytest.mark.parametrize(("step", "cause", "kind"), CASES)
def test_the_line_and_the_cause_are_named(step, cause, kind):
    with lowtide.audit() as audit, contextlib.suppress(RuntimeError):
        run(step, kind)
    found = [(it.kind, it.cause, it.location) for it in audit.findings]
    assert found == [("recompute", cause, line_of(step, "here"))]


def test_a_checkpoint_error_carries_the_cause():
    with pytest.raises(CheckpointError) as unaudited:
        run(memoised, "non-reentrant")
    with lowtide.audit(), pytest.raises(CheckpointError) as caught:
        run(memoised, "non-reentrant")
    added = str(caught.value).removeprefix(str(unaudited.value).rstrip())
    assert line_of(memoised, "here") in added and "cached state" in added
    assert len(added.splitlines()) < 10


def test_a_selective_checkpoint_that_trips_over_autocasts_cache_is_explained():
    with lowtide.audit() as audit:
        try:
            run(shared_weight_cast, "selective")
        except RuntimeError as error:
            assert "cache_enabled=False" in str(error)
        else:
            pytest.skip("this version of PyTorch does not trip")
    assert [it.location for it in audit.findings] == [line_of(shared_weight_cast, "here")]


def constant_memo(options, layer, x):
    memo = []

    def block(x):
        if not memo:
            memo.append(torch.arange(8.0).cos())
        return (layer(x) * memo[0]).sin()

    return checkpoint(block, x, **options)


def rewound_noise(options, layer, x):
    with torch.autocast("cpu", torch.bfloat16):
        return checkpoint(lambda x: F.gumbel_softmax(F.dropout(layer(x))), x, **options)


def other_kernels_without_grad(options, layer, x):
    encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    return checkpoint(encoder, x.view(2, 3, 8), **options)


def workspaces(options, layer, x):
    lstm, bag = nn.LSTM(8, 8), nn.EmbeddingBag(6, 8)
    return checkpoint(lambda x: lstm(x)[0] * bag(torch.arange(6)[None]), x, **options)


def nested(options, layer, x):
    def outer(x):
        return checkpoint(lambda x: F.dropout(layer(x)), x.sin(), **options).tanh()

    return checkpoint(outer, x, **options)


def gradient_inside(options, layer, x):
    def force(x):
        with torch.enable_grad():
            at = x.detach().requires_grad_()
            return x * torch.autograd.grad(at.sin().sum(), at)[0].exp()

    return checkpoint(force, x, **options)


@pytest.mark.parametrize("kind", BOTH)
@pytest.mark.parametrize(
    "step",
    [constant_memo, rewound_noise, other_kernels_without_grad, workspaces, nested, gradient_inside],
)
def test_a_harmless_difference_is_no_finding(step, kind):
    with lowtide.audit() as audit:
        run(step, kind)
    assert audit.findings == [] and audit.checked


def test_a_sound_selective_checkpoint_is_no_finding():
    with lowtide.audit() as audit:
        run(rewound_noise, "selective")
    assert audit.findings == []


def test_a_backward_op_of_a_reentrant_replay_has_its_forward_line():
    def step(options, layer, x):
        def block(x):
            return layer(x).tanh()  # here

        return checkpoint(block, x, **options).sin()

    with planted("tanh_backward", scaled(2)), lowtide.audit() as audit:
        run(step, "reentrant")
    assert [(it.kind, it.location) for it in audit.findings] == [("kernel", line_of(step, "here"))]


def test_a_replay_after_the_block_is_left_alone():
    x = torch.randn(4, requires_grad=True)
    with lowtide.audit() as audit:
        y = checkpoint(torch.sin, x, use_reentrant=False)
    y.sum().backward()
    assert audit.findings == [] and torch.equal(x.grad, x.detach().cos())


def test_a_cache_that_transformers_drops_is_named():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=9, num_hidden_layers=2, **sizes)
    model = transformers.LlamaForCausalLM(config)
    ids = torch.randint(9, (1, 6))
    model.gradient_checkpointing_enable()
    with torch.no_grad():
        prefix = model.eval()(ids, use_cache=True).past_key_values
    with lowtide.audit() as audit:
        model.train()(ids, labels=ids).loss.backward()
        assert audit.findings == []
        with contextlib.suppress(RuntimeError):
            model(ids, past_key_values=prefix)
    assert [it.cause for it in audit.findings] == ["cached-state"]
