"""Writes that go around the dispatcher: the result is identical, or an error."""

import contextlib
import ctypes
import inspect
import threading

import lowtide
import numpy as np
import pytest
import torch
from harness import assert_identical, outcome, replay_forced, through
from lowtide._torch import storages
from torch import nn

pytestmark = pytest.mark.cpu


def hidden_address(tensor):
    """As a C++ extension would get it, with no Python method for lowtide to see."""
    return torch._C.TensorBase.data_ptr(tensor)


def scribble(address, count=8):
    ctypes.memmove(address, np.arange(count, dtype=np.float32).tobytes(), 4 * count)


def test_a_raw_write_into_empty():
    def function(x):
        scratch = torch.empty(8)
        scribble(hidden_address(scratch))
        return (x * scratch).sin() + (x + scratch).cos()

    through(function, (8,))


def test_a_partly_written_empty_is_kept():
    def function(x):
        scratch = torch.empty(16)
        scribble(hidden_address(scratch))
        scratch[8:] = x
        return scratch.sin()

    through(function, (8,))


def test_dropout_masks_are_dropped_although_they_start_empty():
    x = torch.randn(64, requires_grad=True)
    with replay_forced(), lowtide.Budget("min") as budget:
        nn.functional.dropout(x).sum().backward()
    assert budget.last.recomputed_ops == 3  # empty, bernoulli_, div_


@pytest.mark.parametrize("start", [torch.zeros_like, torch.clone, lambda x: x * 2])
def test_a_custom_function_writes_into_its_result(start):
    class Scribbled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            result = start(x)
            before = result + 1
            scribble(hidden_address(result))
            result = (result + before) if start is torch.clone else result
            ctx.save_for_backward(x, result)
            return result

        @staticmethod
        def backward(ctx, grad):
            x, result = ctx.saved_tensors
            return grad * x * result

    through(Scribbled.apply, (12,))


@pytest.mark.parametrize(
    "write",
    [
        lambda t: scribble(t.data_ptr()),
        lambda t: scribble(t.untyped_storage().data_ptr()),
        lambda t: t.detach().numpy().fill(3),
        lambda t: t.detach().apply_(abs),
        lambda t: np.asarray(t.detach()).fill(3),
        lambda t: scribble(np.from_dlpack(t.detach()).ctypes.data),
    ],
    ids=["data_ptr", "storage", "numpy", "apply_", "asarray", "dlpack"],
)
def test_a_raw_write_through_a_pointer_taken_in_the_block(write):
    def function(x):
        before = (x + 1).sin()
        write(x)
        return before * (x + 1).cos() * x.sin()

    through(function, (12,))


def test_a_copy_of_an_array_that_is_then_filled_again():
    array = np.ones(2**15, np.float32)
    x = torch.randn(2**15, requires_grad=True)
    loss = lowtide.checkpoint(lambda: (x + torch.tensor(array)).sin().sum())
    array.fill(7)
    loss.backward()
    assert torch.equal(x.grad, (x + 1).cos())


def test_a_small_outside_tensor_changes_unseen():
    def step(block):
        x, array = torch.randn(8, requires_grad=True), np.zeros(8, np.float32)
        staging, offset = torch.from_numpy(array), torch.ones(8)
        with block:
            loss = 0
            for value in (1, 2):
                array.fill(value)
                loss = loss + (x + staging + offset).sin().sum()
        array.fill(9)
        offset += 1
        with block:
            loss.backward()
        return x.grad

    assert_identical(step)


@pytest.mark.cpu("mps")
def test_a_custom_backward_overwrites_what_it_saved():
    class Thrifty(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.square()

        @staticmethod
        def backward(ctx, grad):
            return ctx.saved_tensors[0].mul_(2).mul_(grad)

    def function(x):
        h = x + 1
        return (h + 1).sin() + Thrifty.apply(h)

    through(function, (8,))


def line_here():
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno}"


def assert_fails_once(step, *words):
    """`step(block)` raises, naming `words`; then it gives the plain result."""
    budget = lowtide.Budget("min")
    with replay_forced():
        with pytest.raises(lowtide.ReplayError) as caught:
            outcome(step, budget)
        assert outcome(step, budget) == outcome(step, contextlib.nullcontext())
    for word in (*words, "zero the gradients"):
        assert (word() if callable(word) else word) in str(caught.value)


@pytest.mark.parametrize("from_thread", [False, True])
def test_a_write_that_nothing_can_see_raises_and_is_then_kept(from_thread):
    lines = []

    def step(block):
        x = torch.randn(8, requires_grad=True)
        with block:
            h = x
            for _ in range(3):
                h, line = h * 2, line_here()
                if from_thread:
                    thread = threading.Thread(target=h.detach().data.add_, args=(1,))
                    thread.start()
                    thread.join()
                    del thread
                else:
                    scribble(hidden_address(h), 4)
                h = (h + 1).sin()
            lines.append(line)
            h.sum().backward()
        return x.grad

    assert_fails_once(step, lambda: f"aten.mul.Tensor at {lines[0]}", "other bytes")


def test_a_reordering_fails_the_checksum():
    def step(block):
        x = torch.randn(8, requires_grad=True)
        with block:
            h = x * 2
            swapped = h.detach().flip(0)
            ctypes.memmove(hidden_address(h), hidden_address(swapped), 32)
            loss = h.sin().sum()
            del h
            loss.backward()
        return x.grad

    assert_fails_once(step, "aten.mul.Tensor")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda t: t.add_(1), "modified by an inplace operation"),
        (lambda t: t.numpy().fill(2), "other bytes"),
        (lambda t: t.untyped_storage().resize_(0), "resized or freed"),
    ],
    ids=["in place", "numpy", "freed"],
)
def test_a_large_outside_tensor_changes_after_the_block(change, cause):
    def step(block):
        x, offset = torch.randn(2**15, requires_grad=True), torch.ones(2**15)
        with block:
            first = (x + offset).sin().sum()
            loss = first + (x - offset).cos().sum()
        change(offset)
        with block:
            loss.backward()
        return x.grad

    assert_fails_once(step, cause, "aten.sub.Tensor")


def test_a_saved_output_changed_after_its_checkpoint_is_not_silently_restored():
    y = lowtide.checkpoint(lambda t: (t * 2).tanh(), torch.randn(8, requires_grad=True))
    y.data.clamp_(-0.1, 0.1)
    loss = y.sum()
    del y
    with pytest.raises(lowtide.ReplayError, match=r"aten\.tanh"):
        loss.backward()


def test_a_kernel_that_is_not_deterministic_leaves_the_weights_alone():
    layer = nn.Linear(8, 8)
    optimizer, before = torch.optim.Adam(layer.parameters()), layer.weight.detach().clone()
    budget = lowtide.Budget("min")

    def step():
        with budget:
            torch.erfinv(layer(torch.ones(2, 8)).detach()).mul(layer.bias).sum().backward()
            optimizer.step()

    with torch.library._scoped_library("aten", "IMPL") as library, replay_forced():
        library.impl("erfinv", lambda x: x + np.random.rand(), "CPU")
        with pytest.raises(lowtide.ReplayError, match=r"aten\.erfinv\.default at .*test_traps"):
            step()
        assert torch.equal(layer.weight, before)
        assert not optimizer.state
        optimizer.zero_grad()
        step()
    assert optimizer.state


def test_keep_avoids_the_error_from_the_first_step():
    def function(x):
        with lowtide.keep():
            h = x * 2
        scribble(hidden_address(h))
        return (h + 1).sin()

    through(function, (8,))


@pytest.mark.cpu("mps")
@pytest.mark.parametrize(
    "function",
    [
        lambda x: nn.functional.ctc_loss(
            x.log_softmax(-1), torch.randint(1, 6, (3, 4)), [9, 7, 5], [4, 2, 1]
        ),
        lambda x: nn.functional.embedding_bag(torch.randint(9, (4, 3)), x.flatten(1), mode="sum"),
        lambda x: nn.LSTM(6, 5)(x)[0],
    ],
    ids=["ctc", "embedding bag", "lstm"],
)
def test_results_with_unwritten_bytes_raise_no_false_alarm(function):
    through(function, (9, 3, 6))


@pytest.mark.cpu("mps")
def test_weights_are_never_marked_or_moved():
    layer = nn.Linear(256, 256)
    address = layer.weight.data_ptr()
    with replay_forced(), lowtide.Budget("min"):
        layer(layer(torch.ones(2, 256))).sum().backward()
        assert layer.weight.data_ptr() == address
    assert not torch._C._is_cow_tensor(layer.weight)


def test_booleans_are_packed_for_accelerators():
    mask = torch.rand(4096) > 0.5
    packed = storages.pack_booleans(mask.untyped_storage())
    assert packed.nbytes() == 512
    assert torch.equal(mask.new_empty(0).set_(storages.unpack_booleans(packed)), mask)


def test_a_mask_with_a_third_value_is_kept():
    x = torch.randn(2**16, requires_grad=True)
    with replay_forced(), lowtide.Budget("min"):
        mask = torch.empty(2**16).bernoulli_(0.5)
        scribble(hidden_address(mask))
        expected, loss = mask.clone(), (x * mask).sum()
        del mask
        loss.backward()
    assert torch.equal(x.grad, expected)


@pytest.mark.parametrize("count", [0, 3, 1024, 5000])
def test_the_checksum_for_accelerators_sees_flips_and_moves(count):
    values = torch.randn(count)
    digest = storages.checksum(values.untyped_storage())
    same = storages.checksum(values.clone().untyped_storage())
    assert torch.equal(digest, same)
    nudged = torch.cat([values[:-1], values[-1:].nextafter(values[-1:] + 1)])
    for other in [-values, nudged, values.roll(1)] if count else []:
        changed = storages.checksum(other.untyped_storage())
        assert not torch.equal(digest, changed)
