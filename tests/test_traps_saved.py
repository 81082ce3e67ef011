"""Ways in which saved-tensor hooks change what is saved, or stand in the way of working code."""

import weakref

import lowtide
import pytest
import torch
from harness import Plain, assert_identical, outcome
from torch import nn
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _disable_current_modes

pytestmark = pytest.mark.usefixtures("small_workspaces")


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        result = x * x
        ctx.save_for_backward(x, result)
        with torch.enable_grad():
            x.detach().requires_grad_().sin()
        return result

    @staticmethod
    def backward(ctx, gradient):
        x, result = ctx.saved_tensors
        return gradient * (x + result)


class Marked(torch.Tensor):
    pass


def with_renewed_node(h):
    view = h[1:]
    h.mul_(2)
    return view, view.sin()


def with_tangent(h):
    with forward_ad.dual_level():
        return [forward_ad.make_dual(h, torch.ones_like(h)).tanh()] * 2


def in_a_list(h):
    torch._foreach_exp_([h, h * 2])
    return h, h


# Each returns a saved tensor, and something that depends on it.
SAVES = {
    "input": lambda h: (h, h.sin()),
    "result": lambda h: [h.tanh()] * 2,
    "result, then input": lambda h: (result := h.tanh(), result.sin()),
    "in place": lambda h: [h.sigmoid_()] * 2,
    "in place on a view": lambda h: [h[1:].sigmoid_()] * 2,
    "view": lambda h: (view := h.t(), view.sin()),
    "stale view": with_renewed_node,
    "constant": lambda h: (scale := h.detach() + 1, h * scale),
    "beside a copy": lambda h: (weight := h.sin(), (h * 1).lerp_(h, weight)),
    "custom input": lambda h: (h, Square.apply(h)),
    "custom result": lambda h: [Square.apply(h)] * 2,
    "with a tangent": with_tangent,
    "in a list": in_a_list,
    "subclass": lambda h: (marked := h.as_subclass(Marked), marked.sin()),
    "subclass result": lambda h: [h.as_subclass(Marked).tanh()] * 2,
}
SWAPS = {
    "new": lambda tensor: tensor.data.clamp(-0.1, 0.1),
    "same storage": lambda tensor: tensor.data[:1].expand(tensor.shape),
}


def swapped(x, save, swap):
    saved, result = SAVES[save](x * 2)
    loss = result.sum()
    saved.data = SWAPS[swap](saved)
    return loss


@pytest.mark.parametrize("swap", SWAPS)
@pytest.mark.parametrize("save", SAVES)
def test_new_data_reaches_backward_where_it_plainly_would(save, swap):
    def step(block):
        x = torch.randn(256, 256, requires_grad=True)
        with block:
            (swapped(x, save, swap) + (x * 3).cos().sum()).backward()
        return x.grad

    assert_identical(step)


def test_new_data_reaches_backward_in_steps_with_room_to_spare():
    def train(budget):
        x = torch.randn(64, 64, requires_grad=True)
        for _ in range(6):
            with budget:
                swapped(x, "input", "new").backward()
        return x.grad

    Plain(train, torch.enable_grad()).assert_matches(outcome(train, lowtide.Budget(extra="1GiB")))


def test_a_weight_may_be_put_back_after_its_checkpoint():
    def step(call):
        layer, x = nn.Linear(256, 256), torch.randn(64, 256, requires_grad=True)
        full = layer.weight.data

        def quantized(x):
            layer.weight.data = (full * 16).round() / 16
            return (layer.weight * x.sin()[0]).sum()

        loss = call(quantized, x)
        layer.weight.data = full
        loss.backward()
        return x.grad

    Plain(step, lambda function, x: function(x)).assert_matches(outcome(step, lowtide.checkpoint))


@pytest.mark.parametrize("save", SAVES)
def test_a_graph_that_is_never_differentiated_is_freed_at_once(save):
    x = torch.randn(256, 256, requires_grad=True)
    with lowtide.Budget():
        saved, result = SAVES[save](x * 2)
    alive = weakref.ref(saved)
    del saved, result
    assert alive() is None


def out_of_sight(x):
    h = x * 2
    with _disable_current_modes():
        h.tanh()


def views_in_a_list(x):
    torch._foreach_exp_([(x * 2)[1:], (x * 3)[1:]])


@pytest.mark.parametrize("function", [out_of_sight, views_in_a_list])
def test_a_result_that_is_taken_for_an_input_does_not_keep_its_graph_alive(function):
    x = torch.randn(64, 64, requires_grad=True)
    with lowtide.Budget():
        function(x)
    alive = weakref.ref(x)
    del x
    assert alive() is None


class Tagged(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(None, x)
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        ctx.saved_tensors[1].data = ctx.saved_tensors[1].data + 1
        _, x = ctx.saved_tensors
        return gradient * x * x.scale


@pytest.mark.parametrize("is_held", [False, True])
def test_a_custom_function_sees_later_changes_to_its_input(is_held):
    def step(block):
        x = torch.randn(256, 256, requires_grad=True)
        with block:
            h = x * 2
            loss = Tagged.apply(h).cos().sum()
            h.scale = 5
            h = h if is_held else None
            [gradient] = torch.autograd.grad(loss, x, create_graph=True)
            gradient.sum().backward()
        return gradient, x.grad

    assert_identical(step, replays=None if is_held else True)


def test_what_a_custom_function_has_saved_can_be_swapped_after_backward():
    weight = nn.Parameter(torch.ones(4))
    with lowtide.Budget():
        result = Square.apply(weight)
        result.sum().backward()
    torch.utils.swap_tensors(weight, nn.Parameter(torch.zeros(4)))
    assert (weight.sum().item(), result.sum().item()) == (0, 4)


@pytest.mark.parametrize("needed_grad", [False, True])
def test_requires_grad_that_changes_before_a_graph_is_created_raises(needed_grad):
    x, weight = torch.ones(4, requires_grad=True), torch.ones(4, requires_grad=needed_grad)
    with lowtide.Budget():
        loss = (x * weight).sum()
        weight.requires_grad_(not needed_grad)
        assert torch.equal(torch.autograd.grad(loss, x, retain_graph=True)[0], weight)
        with pytest.raises(RuntimeError, match=r"requires_grad of a tensor of shape \[4\]"):
            torch.autograd.grad(loss, x, create_graph=True)


def test_tensors_that_were_only_read_can_be_swapped():
    def step(block):
        x, offset = torch.randn(256, 256, requires_grad=True), torch.randn(256, 256)
        with block:
            loss = (x + offset).sin().sum()
            torch.utils.swap_tensors(offset, torch.zeros(256, 256))
            loss.backward()
        return x.grad

    assert_identical(step)


def test_a_saved_tensor_takes_the_users_own_hooks():
    def step(block):
        x = torch.randn(256, 256, requires_grad=True)
        with block:
            y = (x * 2).sin()
            y.grad_fn._raw_saved_self.register_hooks(torch.Tensor.half, torch.Tensor.float)
            with pytest.raises(RuntimeError, match="already been set"):
                y.grad_fn._raw_saved_self.register_hooks(torch.clone, torch.clone)
            y = y.cos()
            y.sum().backward()
        return x.grad

    assert_identical(step)


@pytest.mark.filterwarnings("ignore")
def test_a_compiled_function_transform_runs_inside():
    def step(block):
        torch.compiler.reset()
        slope = torch.func.grad(lambda x: x.sin().sum())
        slope = torch.compile(slope, backend="aot_eager", fullgraph=True)
        x = torch.randn(256, 256, requires_grad=True)
        with block:
            ((x * 2).cos() * slope(x.detach())).sum().backward()
        return x.grad

    assert_identical(step)


def test_a_replay_that_proved_wrong_is_never_served():
    x, offset = torch.randn(256, 256, requires_grad=True), torch.randn(256, 256)
    loss = lowtide.checkpoint(lambda: (x + offset).tanh().sum())
    offset.data.add_(1)
    for _ in range(2):
        with pytest.raises(lowtide.ReplayError):
            _ = loss.grad_fn.next_functions[0][0]._saved_result
    with pytest.raises(lowtide.ReplayError):
        loss.backward()
    assert x.grad is None
