"""A step goes on, with the same bits, when the device refuses a request that was planned for."""

import contextlib
import ctypes
import functools
import operator
import signal
import sys

import lowtide
import mockcuda
import pytest
import torch
from harness import MIB, Plain, outcome

pytestmark = pytest.mark.usefixtures("small_workspaces")


@pytest.fixture(autouse=True)
def card():
    """Leaves room for the plain step and little more."""
    total = torch.cuda.mem_get_info()[1]
    mockcuda.set_capacity(torch.cuda.memory_reserved() + 96 * MIB)
    yield
    mockcuda.set_capacity(total)


def take_the_rest():
    """As another process would."""
    torch.cuda.empty_cache()
    mockcuda.set_capacity(torch.cuda.memory_reserved())


def refusals():
    return torch.cuda.memory_stats()["num_ooms"]


def step(block, where=None, side=None):
    """Saves 48 MiB, and in backward makes four more gradients that all stay."""
    x = torch.randn(MIB // 4, requires_grad=True)
    weights = [torch.randn(MIB // 4, requires_grad=True) for _ in range(4)]
    torch.cuda.synchronize()
    with block:
        with torch.cuda.stream(side):
            h = x
            for _ in range(36):
                h = torch.dropout(h, 0.1, True).sin()
        torch.cuda.synchronize()
        if where == "forward":
            take_the_rest()
        for weight in weights:
            h = (h * weight).tanh()
        loss = h.sum()
        if where == "backward":
            take_the_rest()
        loss.backward()
    torch.cuda.synchronize()
    return loss, x.grad, [it.grad for it in weights]


@pytest.mark.parametrize(
    ("where", "has_side_stream"), [("forward", False), ("backward", False), ("forward", True)]
)
def test_the_step_frees_more_and_goes_on(where, has_side_stream):
    plain, before = Plain(step, contextlib.nullcontext()), refusals()
    torch.cuda.empty_cache()
    budget, side = lowtide.Budget(), torch.cuda.Stream() if has_side_stream else None
    plain.assert_matches(outcome(step, budget, where, side))
    assert refusals() > before
    assert budget.last.recomputed_ops > 0


def test_the_plain_step_does_not_survive_the_same():
    with pytest.raises(torch.OutOfMemoryError):
        step(contextlib.nullcontext(), "backward")


def test_a_request_that_can_never_be_served_frees_nothing():
    x = torch.randn(MIB // 4, requires_grad=True)
    with lowtide.Budget() as budget:
        loss = x.sin().sin().sin().sum()
        with pytest.raises(torch.OutOfMemoryError):
            torch.UntypedStorage(2**40, device="cuda")
        loss.backward()
    assert budget.last.recomputed_ops == 0


def ask_a_full_card(*before):
    """Runs no Python between the calls of `before` and a request that freeing can serve."""
    h = torch.randn(MIB // 2, requires_grad=True)
    with lowtide.Budget():
        for _ in range(16):
            h = (h * 1.1).sin()
        take_the_rest()
        ask = functools.partial(torch.UntypedStorage, 12 * MIB, device="cuda")
        list(map(operator.call, [*before, ask]))
        h.sum().backward()


@pytest.mark.parametrize(
    ("number", "handler", "raised"),
    [
        (signal.SIGINT, signal.default_int_handler, KeyboardInterrupt),
        (signal.SIGTERM, lambda *_: sys.exit(1), SystemExit),
    ],
)
def test_a_signal_during_a_refusal_arrives(number, handler, raised):
    previous, before = signal.signal(number, handler), refusals()
    try:
        with pytest.raises(raised):
            ask_a_full_card(functools.partial(ctypes.PyDLL(None)["raise"], int(number)))
    finally:
        signal.signal(number, previous)
    assert refusals() > before


def test_an_observers_error_is_not_taken_for_a_refusal():
    errors = [LookupError("from the observer")]

    def observe(*sizes):
        # It cannot be detached, so it raises only once.
        if errors:
            raise errors.pop()

    torch._C._cuda_attach_out_of_memory_observer(observe)
    with pytest.raises(LookupError, match="from the observer"):
        ask_a_full_card()


def test_a_forward_op_is_run_again_if_the_allocator_itself_does_not_retry():
    plain, budget, calls = Plain(step, contextlib.nullcontext()), lowtide.Budget(), []

    def refuse_once(compute, *args, **kwargs):
        calls.append(args)
        if len(calls) == 1:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return compute(*args, **kwargs)

    with mockcuda.planted(torch.ops.aten.tanh.default, refuse_once):
        plain.assert_matches(outcome(step, budget))
    assert budget.last.recomputed_ops > 0
