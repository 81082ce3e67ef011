"""Fused RNNs are recomputed, although no two runs leave the same bytes in their workspace."""

import itertools
import warnings

import lowtide
import pytest
import torch
from harness import (
    IS_DETERMINISTIC,
    ON_MOCK,
    assert_identical,
    assert_stack_matches_checkpointing,
    replay_forced,
)
from torch import nn
from torch.nn.utils import rnn
from torch.utils._python_dispatch import _disable_current_modes

pytestmark = pytest.mark.usefixtures("small_workspaces")

FORMS = {
    "deep": {"num_layers": 3, "dropout": 0.3},
    "bidirectional": {"num_layers": 2, "bidirectional": True, "batch_first": True, "bias": False},
}


class Outputs(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x)[0]


def litter():
    """Leaves other bytes in free memory each time."""
    return [torch.empty(2**size, dtype=torch.uint8).fill_(next(_fill)) for size in range(10, 18)]


_fill = itertools.cycle(range(251))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("is_packed", [False, True])
def test_each_form_gives_the_same_gradients_twice(kind, form, is_packed):
    def step(block):
        layer, x = kind(6, 5, **FORMS[form]), torch.randn(4, 4, 6, requires_grad=True)
        with block:
            h = x * 2
            h, states = layer(rnn.pack_padded_sequence(h, [4, 3, 3, 1]) if is_packed else h)
            loss = (h.data if is_packed else h).sin().sum() + states[-1].cos().sum()
            del h, states
            for retain_graph in (True, False):
                litter()
                loss.backward(retain_graph=retain_graph)
        return x.grad, [it.grad for it in layer.parameters()]

    assert_identical(step)


@pytest.mark.cpu
def test_second_derivatives():
    def step(block):
        layer, x = nn.LSTM(6, 5, 2), torch.randn(4, 3, 6, requires_grad=True)
        with block:
            [slope] = torch.autograd.grad(layer(x * 2)[0].sin().sum(), x, create_graph=True)
            slope.square().sum().backward()
        return slope, x.grad, [it.grad for it in layer.parameters()]

    assert_identical(step)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_the_peak_is_as_low_as_checkpointings(kind):
    assert_stack_matches_checkpointing(lambda: Outputs(kind(32, 32)), torch.randn(8, 128, 32))


@pytest.mark.cpu
def test_a_workspace_from_other_weights_raises():
    layer, x = nn.LSTM(6, 5), torch.randn(4, 3, 6)
    with replay_forced(), lowtide.Budget("min"):
        output, states = layer(x)
        # With every real result held, only the workspace is made again.
        node = output.grad_fn
        held = node._saved_result1, node._saved_result2
        loss = output.sum()
        layer.bias_hh_l0.data.detach().numpy()[:] += 1
        with pytest.raises(lowtide.ReplayError, match="mkldnn_rnn_layer"):
            loss.backward()
    del held, states


@pytest.fixture
def toy_cudnn():
    """Stands in for cuDNN, whose reserve is partly unwritten and is written by backward. Yields the
    forward calls so far."""
    calls = []

    def forward(x, weights, _, flat, hx, *options):
        calls.append(None)
        output = (x * weights[0]).tanh()
        reserve = torch.cat([1 - output**2, torch.full_like(x, len(calls))]).view(torch.uint8)
        return output, output[-1:].clone(), hx.new_empty(0), reserve, weights[0].clone()

    def backward(x, weights, _, flat, hx, cx, output, gradient, *options):
        slope = options[-2].view(x.dtype)[: len(x)].mul_(gradient)
        return slope * flat, hx.clone(), hx.new_empty(0), [(slope * x).sum((0, 1))]

    with warnings.catch_warnings(), torch.library._scoped_library("aten", "IMPL") as library:
        warnings.simplefilter("ignore")
        library.impl("_cudnn_rnn", forward, "CUDA")
        library.impl("_cudnn_rnn_backward", backward, "CUDA")
        yield calls


def through_cudnn(x, weight, dropout=0.0):
    state, sizes = x.new_zeros(1, *x.shape[1:]), (2, 8, 0, 1, False)
    options = (*sizes, dropout, True, False, [], None)
    return torch.ops.aten._cudnn_rnn(x, [weight], 1, None, state, None, *options)[0]


@pytest.mark.skipif(not ON_MOCK, reason="it replaces a CUDA kernel")
@pytest.mark.parametrize(
    ("dropout", "is_deterministic", "is_replayed"),
    [(0.0, True, True), (0.0, False, False), (0.5, True, False)],
)
def test_cudnn_runs_again_only_if_it_is_sure_to_repeat(
    toy_cudnn, dropout, is_deterministic, is_replayed
):
    def step(block):
        x, weight = torch.randn(4, 3, 8, requires_grad=True), torch.randn(8, requires_grad=True)
        toy_cudnn.clear()
        with block:
            loss = through_cudnn(x * 2, weight, dropout).sin().sum()
            loss.backward(retain_graph=True)
            loss.backward()
        return x.grad, weight.grad

    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(is_deterministic, warn_only=True)
    try:
        assert_identical(step)
    finally:
        torch.use_deterministic_algorithms(before, warn_only=True)
    assert (len(toy_cudnn) > 1) == is_replayed


@pytest.mark.skipif(not ON_MOCK, reason="it replaces a CUDA kernel")
@pytest.mark.skipif(not IS_DETERMINISTIC, reason="cuDNN's results are then kept")
def test_a_reserve_from_other_weights_raises(toy_cudnn):
    x, weight = torch.randn(4, 3, 8), torch.randn(8, requires_grad=True)
    with replay_forced(), lowtide.Budget("min"):
        output = through_cudnn(x, weight)
        held = output.grad_fn._saved_result4
        with _disable_current_modes():
            weight.data.add_(1)
        with pytest.raises(lowtide.ReplayError, match="_cudnn_rnn"):
            output.sum().backward()
    del held
