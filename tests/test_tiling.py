"""Losses on large logits keep their bits in a fraction of the memory, or agree to rounding."""

import contextlib
import copy
import re

import losses
import lowtide
import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, Plain, bits, inside, outcome, peak_of
from losses import Batch
from torch import nn

pytestmark = [
    pytest.mark.usefixtures("small_workspaces"),
    pytest.mark.skipif(DEVICE == "mps", reason="only products are tiled on MPS"),
]
each_loss = pytest.mark.parametrize("loss_of", losses.ALL, ids=lambda it: it.__name__)


def biased_gives_view():
    """As in older releases. The derivative of a write to a view is not tiled."""
    return nn.Linear(2, 2)(torch.ones(2, 2, 2))._base is not None


def measure(block, train):
    """The peak of `train` inside `block`, and what it returns."""
    results = []
    return peak_of(inside(block, lambda: results.extend(train()))), results


def error_of(results, reference):
    return [
        torch.dist(it.double(), exact).item() for it, exact in zip(results, reference, strict=True)
    ]


def assert_as_near(results, plain, reference):
    """The loss is one number, whose error may happen to be far less than its last bit."""
    bounds = [2 * it for it in error_of(plain, reference)]
    bounds[0] = max(bounds[0], 2 * torch.finfo(plain[0].dtype).eps * abs(reference[0].item()))
    assert all(map(float.__le__, error_of(results, reference), bounds)), bounds


@each_loss
def test_a_loss_keeps_its_bits_in_a_fraction_of_the_peak_or_agrees_in_less(loss_of):
    # Each loss takes one of the two types.
    dtype = (torch.float32, torch.bfloat16)[losses.ALL.index(loss_of) % 2]
    has_bias = loss_of.__name__ < "e" and not (loss_of is losses.banned and biased_gives_view())
    batch = Batch(length=257, vocabulary=1031, width=8, dtype=dtype, bias=has_bias)
    exact = copy.deepcopy(batch)
    exact.hidden = batch.hidden.detach().double().requires_grad_()
    exact.head.double(), exact.frozen.double()

    def train():
        return batch.train(loss_of)

    plain_peak, plain = measure(contextlib.nullcontext(), train)
    # A mask leaves the plain step fewer rows, but the logits have them all.
    plain_peak = max(plain_peak, 12 * batch.tokens.numel() * batch.vocabulary)
    budget = lowtide.Budget(extra="min")
    # The first checksum on a device makes its keys.
    inside(budget, train)()
    peak, results = measure(budget, train)
    assert list(map(bits, results)) == list(map(bits, plain))
    assert peak <= 0.4 * plain_peak, budget.last

    peak, results = measure(lowtide.Budget(extra="min", exact=False), train)
    assert peak <= 0.12 * plain_peak
    assert_as_near(results, plain, exact.train(loss_of))


def language_model(name, **options):
    transformers = pytest.importorskip("transformers")
    config = getattr(transformers, f"{name}Config")(
        **{"vocab_size": 4001, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1},
        **{"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8, "use_cache": False},
        **options,
    )
    return transformers.AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize("name", ["Llama", "Qwen2", "Gemma2"])
def test_a_language_model_is_tiled_under_its_own_loss_while_its_output_is_held(name):
    model = language_model(name, tie_word_embeddings=name != "Llama")
    tokens = torch.randint(4001, (8, 65))

    def train():
        model.zero_grad()
        output = model(tokens, labels=tokens)
        output.loss.backward()
        return [output.loss, output.logits, *(it.grad for it in model.parameters())]

    plain_peak, plain = measure(contextlib.nullcontext(), train)
    peak, results = measure(lowtide.Budget(extra="min"), train)
    assert list(map(bits, results)) == list(map(bits, plain))
    assert peak <= 0.4 * plain_peak
    peak, results = measure(budget := lowtide.Budget(extra="min", exact=False), train)
    assert budget.last.plain_peak_bytes == pytest.approx(plain_peak, rel=0.03)
    assert peak <= 0.12 * plain_peak
    torch.testing.assert_close(results, plain)


@pytest.mark.parametrize("exact", [True, False])
def test_autocast_and_a_scaler_work(exact):
    def step(block):
        batch, scaler = Batch(), torch.amp.GradScaler(DEVICE, init_scale=1024.0)
        optimizer = torch.optim.SGD(batch.head.parameters(), lr=1.0)
        for _ in range(2):
            with block:
                with torch.autocast(DEVICE, torch.bfloat16):
                    logits = batch.logits().float()
                    loss = losses.summed(batch, logits)
                scaler.scale(loss / 2).backward()
                scaler.step(optimizer)
                scaler.update()
        return loss.detach(), logits.detach(), batch.head.weight.detach()

    budget = lowtide.Budget("min", exact=exact)
    if exact:
        Plain(step, contextlib.nullcontext()).assert_matches(outcome(step, budget))
    else:
        torch.testing.assert_close(step(budget), step(contextlib.nullcontext()), atol=0.02, rtol=0)
    assert budget.last.tiled_bytes > 0


@pytest.mark.parametrize("exact", [True, False])
def test_each_gradient_arrives_once_as_a_plain_tensor(exact):
    batch, arrivals = Batch(bias=True), []
    for weight in batch.head.parameters():
        weight.register_hook(lambda gradient: arrivals.append(type(gradient)))
    with lowtide.Budget("min", exact=exact):
        batch.train(losses.with_z_loss)
    assert arrivals == [torch.Tensor, torch.Tensor]


def test_a_step_with_room_is_left_alone_and_one_without_holds_its_limit():
    batch = Batch(sequences=8)
    plain_peak, plain = measure(contextlib.nullcontext(), lambda: batch.train(losses.shifted))
    for share, exact in ((2.0, False), (0.9, True), (0.5, True), (0.9, False), (0.2, False)):
        # An accelerator's limit has to leave room for rounding in its allocator.
        limit = share * plain_peak + (0 if DEVICE == "cpu" else 2**22 * (share > 0.5))
        budget = lowtide.Budget(extra=limit, exact=exact)
        peak, results = measure(budget, lambda: batch.train(losses.shifted))
        assert peak <= limit
        assert (budget.last.tiled_bytes > 0) == (share < 1)
        assert budget.last.plain_peak_bytes == pytest.approx(plain_peak, rel=0.4)
        assert ("agree to rounding" in str(budget.last)) == (share == 0.2)
        assert share == 0.2 or list(map(bits, results)) == list(map(bits, plain))


def test_an_error_gives_a_floor_that_works_and_the_lower_one_of_the_inexact_option():
    batch = Batch(sequences=16)
    with pytest.raises(lowtide.BudgetError) as raised, lowtide.Budget(extra="100KB"):
        batch.train(losses.cross_entropy)
    floor = raised.value.floor_bytes
    lower = int(re.search(r"exact=False.*extra=.*\((\d+) bytes\)", str(raised.value))[1])
    assert lower <= floor - 0.85 * 4 * batch.tokens.numel() * batch.vocabulary
    for limit, exact in ((floor, True), (lower, False)):
        batch.take_gradients()
        budget = lowtide.Budget(extra=limit, exact=exact)
        assert measure(budget, lambda: batch.train(losses.cross_entropy))[0] <= limit


def test_logits_from_elsewhere_and_from_a_batched_product_are_tiled_too():
    batch = Batch()
    given = batch.logits().detach().requires_grad_()

    def from_a_leaf():
        return torch.autograd.grad(losses.smoothed(batch, given), given)

    def from_einsum():
        logits = torch.einsum("btd,vd->btv", batch.hidden, batch.head.weight)
        return torch.autograd.grad(losses.smoothed(batch, logits), batch.head.weight)

    for train in (from_a_leaf, from_einsum):
        plain_peak, plain = measure(contextlib.nullcontext(), train)
        peak, results = measure(lowtide.Budget(extra="min"), train)
        assert list(map(bits, results)) == list(map(bits, plain))
        assert peak <= 0.5 * plain_peak


class Gated(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.gate, self.up = nn.Linear(width, 16 * width), nn.Linear(width, 16 * width, bias=False)
        self.drop, self.down = nn.Dropout(dropout), nn.Linear(16 * width, width)

    def forward(self, x):
        return x + self.down(self.drop(F.silu(self.gate(x)) * self.up(x)))


@pytest.mark.parametrize(("dropout", "share"), [(0.0, 0.25), (0.1, 0.8)])
def test_the_middle_of_an_mlp_is_tiled_only_if_inexact(dropout, share):
    model, x = nn.Sequential(*(Gated(16, dropout) for _ in range(3))), torch.randn(2, 1024, 16)

    def train():
        torch.manual_seed(0)
        return torch.autograd.grad(model(x).square().mean(), list(model.parameters()))

    exact, inexact = lowtide.Budget(extra="min"), lowtide.Budget(extra="min", exact=False)
    for _ in range(2):
        (exact_peak, plain), (peak, results) = measure(exact, train), measure(inexact, train)
        torch.testing.assert_close(results, plain)
    assert exact.last.tiled_bytes == 0
    assert peak <= share * exact_peak


def test_exact_takes_only_a_boolean():
    with pytest.raises(TypeError, match="exact must be True or False, not 'no'"):
        lowtide.Budget(exact="no")


def test_a_head_may_be_an_einsum():
    batch = Batch(length=257, vocabulary=1031, width=8)
    batch.logits = lambda: torch.einsum("btd,vd->btv", batch.hidden, batch.head.weight)
    plain_peak, plain = measure(contextlib.nullcontext(), lambda: batch.train(losses.summed))
    budget = lowtide.Budget(extra="min", exact=False)
    peak, results = measure(budget, lambda: batch.train(losses.summed))
    assert peak <= 0.12 * plain_peak
    torch.testing.assert_close(results, plain)


@pytest.mark.parametrize("exact", [True, False])
def test_a_loss_that_cannot_be_tiled_takes_no_more_than_it_plainly_does(exact):
    batch = Batch(length=257)

    def train():
        F.cross_entropy(batch.logits().transpose(1, 2), batch.labels).backward()
        return batch.take_gradients()

    plain_peak = measure(contextlib.nullcontext(), train)[0]
    assert measure(lowtide.Budget(extra="min", exact=exact), train)[0] <= 1.02 * plain_peak


@pytest.mark.parametrize("then", [torch.clone, torch.sigmoid, lambda x: x.softmax(-1)])
def test_inexact_logits_equal_their_own_maximum(then):
    batch = Batch(width=128, vocabulary=4099)
    with lowtide.Budget(extra="min", exact=False):
        scores = then(batch.logits()[batch.mask])
        best = scores.amax(-1, keepdim=True)
        assert (scores == best).any(-1).all()
        best.sum().backward()
    assert batch.hidden.grad[batch.mask].any(-1).all()
