"""Ctrl-C arrives as itself, wherever it lands, and leaves PyTorch as it was."""

import contextlib
import gc
import itertools
import os
import signal
import subprocess
import sys

import lowtide
import numpy as np
import pytest
import stress
import torch
from harness import pytorch_state
from lowtide import _native

pytestmark = pytest.mark.cpu


@pytest.fixture(autouse=True)
def ctrl_c_raises():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


def interrupted_at(moment, step):
    """Whether `step` lasted until that moment, and whether the interrupt came out of it."""
    moments = itertools.count()

    def profile(frame, event, argument):
        # Python looks for signals as a function starts, and when a C function has returned.
        if event in ("call", "c_return") and next(moments) == moment:
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    try:
        sys.setprofile(profile)
        step()
        sys.setprofile(None)
    except KeyboardInterrupt:
        return True, True
    return next(moments) > moment, False


@pytest.mark.parametrize(
    ("way", "stride"),
    [("marked", 5), ("attached", 5), ("checkpoint", 5), ("chunked", 29), ("audit", 41)],
)
def test_at_any_moment_of_a_step(way, stride):
    job = stress.Job(way)
    with job.surrounded():
        job.train()
        before = pytorch_state()
        for moment in itertools.count(step=stride):
            was_sent, arrived = interrupted_at(moment, lambda: job.step(way))
            if not was_sent:
                break
            assert (moment, arrived, job.damage(before)) == (moment, True, None)
    assert moment > 20 * stride


def test_at_any_moment_of_attaching():
    budget, model, before = lowtide.Budget(), torch.nn.Identity(), pytorch_state()

    def attach():
        with budget.attach(model):
            pass

    attach()
    for moment in itertools.count():
        was_sent, arrived = interrupted_at(moment, attach)
        if not was_sent:
            break
        assert (moment, arrived, pytorch_state()) == (moment, True, before)
    assert moment > 20


@contextlib.contextmanager
def interrupted_in_native_code():
    """Python runs a handler twice at one instruction only if native code looks for signals."""
    places = [None]

    def handler(number, frame):
        if places[0] == (frame, frame.f_lasti):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            raise KeyboardInterrupt
        places[0] = frame, frame.f_lasti

    before = signal.signal(signal.SIGVTALRM, handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.005, 0.005)
            yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


@pytest.mark.skipif(os.name != "posix", reason="it needs setitimer")
def test_in_a_search_for_a_plan():
    x, budget = torch.randn(2**14, requires_grad=True), lowtide.Budget(extra="min")

    def gradient(first_op=None):
        with first_op or contextlib.nullcontext():
            h = x.sin()
        if first_op:
            h = x.sin()
        for _ in range(1500):
            h = h.sin() + x
        return torch.autograd.grad(h.sum(), x)[0]

    expected, before = gradient(), pytorch_state()
    with budget:
        gradient()
    for query in (budget.tradeoff, lambda: budget.last.floor_bytes):
        with interrupted_in_native_code():
            query()
    assert budget.last.floor_bytes < budget.last.plain_peak_bytes / 10
    with budget:
        assert torch.equal(gradient(interrupted_in_native_code()), expected)
    assert pytorch_state() == before


def test_one_that_lands_in_a_finalizer_is_not_lost():
    weight = torch.ones(2**15, requires_grad=True)
    held = [torch.from_numpy(np.ones(2**15, "f"))]
    with lowtide.Budget():
        (held[0] * weight).sum().backward()
    assert interrupted_at(2, lambda: (held.clear(), sum(()))) == (True, True)


@pytest.mark.skipif(os.name != "posix", reason="it needs sigaction")
def test_a_handler_that_a_library_has_put_over_pythons_stays():
    program = """if True:
        import faulthandler, signal, lowtide
        signal.signal(signal.SIGUSR1, lambda *_: print("python"))
        faulthandler.register(signal.SIGUSR1, chain=True)
        with lowtide.Budget():
            pass
        signal.raise_signal(signal.SIGUSR1)
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.stdout, "most recent call first" in done.stderr) == ("python\n", True)


def test_a_collection_may_begin_while_a_wrapper_is_being_made():
    """Python 3.11 can collect as it makes an object's `__dict__`, before its fields are set."""
    kept, thresholds = [], gc.get_threshold()
    try:
        for index in range(1000):
            gc.set_threshold(1 + index % 5)
            kept.append(_native.Uninterrupted(int))
    finally:
        gc.set_threshold(*thresholds)
    assert all(it() == 0 for it in kept)
