"""Subclasses with no dispatch handler are freed like plain tensors, and cannot tell."""

import collections
import contextlib

import lowtide
import pytest
import torch
from harness import (
    Plain,
    assert_identical,
    assert_stack_matches_checkpointing,
    outcome,
    peak_of,
    replay_forced,
)
from torch import nn

pytestmark = pytest.mark.usefixtures("small_workspaces")
CALLS = collections.Counter()


class Bare(torch.Tensor):
    pass


class Tracked(torch.Tensor):
    """Hands its attributes on to each result, as MONAI's `MetaTensor` does."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        CALLS[getattr(func, "__qualname__", "")] += 1
        result = super().__torch_function__(func, types, args, kwargs)
        if isinstance(result, cls):
            result.depth = max(getattr(it, "depth", 0) for it in args) + 1
        return result


class Misleading(torch.Tensor):
    """Answers for the tensor that it encodes, as the weights of some quantized models do."""

    shape = property(lambda self: torch.Size([1]))

    def refuse(self, *args):
        raise NotImplementedError

    detach = stride = untyped_storage = refuse


class Slotted(torch.Tensor):
    __slots__ = ("depth",)


class Finalized(torch.Tensor):
    count = 0

    def __del__(self):
        Finalized.count += 1


class Weight(nn.Parameter):
    pass


def mlp():
    return nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 32))


@pytest.mark.parametrize("kind", [Bare, Tracked])
def test_the_peak_is_as_low_as_checkpointings(kind):
    assert_stack_matches_checkpointing(mlp, torch.randn(1024, 32).as_subclass(kind))


@pytest.mark.parametrize("kind", [Bare, Tracked, Misleading, Slotted])
@pytest.mark.parametrize("shape", [(64, 64), (2, 2, 2, 2, 2, 128)])
def test_inputs_results_and_views_are_recomputed(kind, shape):
    def step(block):
        x = torch.randn(shape, requires_grad=True)
        with block:
            h = (x * 2).as_subclass(kind).sin().tanh().mT.cos().sigmoid_()
            h = (h * h)[1:].exp_().sum()
            h.backward()
        return x.grad

    assert_identical(step)


class Peek(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, seen):
        ctx.seen, result = seen, x.sin()
        ctx.save_for_backward(x, result)
        return result

    @staticmethod
    def backward(ctx, gradient):
        for it in (*ctx.saved_tensors, *ctx.saved_tensors):
            ctx.seen.append((type(it).__name__, getattr(it, "depth", None), it.requires_grad))
        x, result = ctx.saved_tensors
        return (gradient * x * result).as_subclass(torch.Tensor), None


@pytest.mark.parametrize("kind", [Bare, Tracked, Slotted])
@pytest.mark.parametrize("create_graph", [False, True])
def test_a_custom_function_sees_the_class_and_attributes(kind, create_graph):
    def step(block):
        x, seen = torch.randn(64, 64, requires_grad=True), []
        with block:
            h = (x * 2).as_subclass(kind)
            loss = Peek.apply(h, seen).cos().cos().sum()
            h.__dict__ = {}
            h.depth = 7
            del h
            [gradient] = torch.autograd.grad(loss, x, create_graph=create_graph)
            if create_graph:
                gradient.sum().backward()
        assert seen[0] == (kind.__name__, 7, True)
        return gradient.as_subclass(torch.Tensor), x.grad, seen

    assert_identical(step)


def test_a_finalizer_runs_no_more_often():
    def step(block):
        x, Finalized.count = torch.randn(64, 64, requires_grad=True), 0
        with block:
            Peek.apply((x * 2).as_subclass(Finalized), []).cos().cos().sum().backward()
        return x.grad, Finalized.count

    assert_identical(step)


@pytest.mark.parametrize("is_forced", [False, True])
def test_torch_function_is_called_no_more_often(is_forced):
    def step(block):
        model, x = mlp(), torch.randn(256, 32).as_subclass(Tracked).requires_grad_()
        CALLS.clear()
        for _ in range(3):
            with block:
                Peek.apply(model(x).tanh_(), []).sum().backward()
        return dict(CALLS), x.grad.as_subclass(torch.Tensor)

    plain = Plain(step, contextlib.nullcontext())
    with replay_forced() if is_forced else contextlib.nullcontext():
        plain.assert_matches(outcome(step, lowtide.Budget("min")))


def test_a_write_after_saving_raises_as_it_plainly_does():
    x = torch.randn(64, 64, requires_grad=True)
    with replay_forced(), lowtide.Budget("min"):
        h = (x * 2).as_subclass(Bare)
        loss = h.sin().sum()
        h.add_(1)
        del h
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize("kind", [nn.Parameter, Weight])
def test_a_frozen_weight_of_any_class_is_not_copied(kind):
    weights = [kind(torch.randn(128, 128), requires_grad=False) for _ in range(16)]
    x = torch.randn(1, 128, requires_grad=True)

    def train():
        with lowtide.Budget("min"):
            torch.stack([x @ it for it in weights]).sin().sum().backward()

    assert peak_of(train) < 4 * weights[0].nbytes
