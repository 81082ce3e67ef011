"""Ways in which one thread's use of lowtide could reach another thread."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import lowtide
import pytest
import stress
import torch
from harness import assert_identical, through
from lowtide._engine import session
from lowtide._torch import devices
from torch._subclasses import FakeTensorMode
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils import _python_dispatch

pytestmark = pytest.mark.usefixtures("small_workspaces")


def elsewhere(work, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work, *args).result()


def test_threads_that_draw_and_evaluate_are_not_disturbed():
    faults, replayed = stress.beside_threads(lambda steps: steps == 12)
    assert faults == [] and replayed > 0


def test_a_generator_that_is_passed_is_left_alone_by_a_replay():
    def step(block):
        generator = torch.Generator(torch.get_default_device()).manual_seed(1)
        x = torch.randn(256, 256, requires_grad=True)
        with block:
            noisy = (x + torch.randn(256, 256, generator=generator)).sin().sum()
            generator.manual_seed(2)
            noisy.backward()
        return x.grad, torch.rand(4, generator=generator)

    assert_identical(step)


@pytest.fixture
def other_thread():
    """Runs a call on a thread that lasts for the test."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        yield lambda *call: pool.submit(*call).result()


def watch_setter(monkeypatch, getter):
    """Lists what replays set a setting to."""
    changes = []
    for it in devices.require("cpu").settings:
        if it.get is getter:
            monkeypatch.setattr(it, "set", lambda to, real=it.set: (changes.append(to), real(to)))
    # Only a new tape asks for the settings.
    monkeypatch.setattr(session._threads, "recorder", None, raising=False)
    return changes


@pytest.mark.cpu
def test_a_replay_on_floats_leaves_the_default_dtype_alone(monkeypatch):
    def function(x):
        torch.set_default_dtype(torch.float64)
        try:
            return (x @ x + torch.ones(64, dtype=x.dtype)).sin()
        finally:
            torch.set_default_dtype(torch.float32)

    changes = watch_setter(monkeypatch, torch.get_default_dtype)
    through(function, (64, 64))
    assert changes == []


@pytest.mark.cpu
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the hooks")
@pytest.mark.parametrize("is_idle", [True, False])
def test_a_replay_changes_a_setting_only_beside_idle_threads(is_idle, other_thread, monkeypatch):
    def function(x):
        other_thread(int if is_idle else torch.ones, 1)
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            return (x @ x).sin()

    changes = watch_setter(monkeypatch, torch._C._get_mkldnn_enabled)
    through(function, (64, 64))
    assert bool(changes) == is_idle


@pytest.mark.cpu
def test_a_seed_that_another_thread_sets_just_before_a_draw_is_not_missed(other_thread):
    class Seeding(_python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.bernoulli_.float:
                other_thread(torch.default_generator.manual_seed, 7)
            return func(*args, **(kwargs or {}))

    with Seeding():
        through(lambda x: torch.nn.functional.dropout(x).sin(), (64, 64))


def test_steps_that_overlap_leave_no_flag_set():
    entered, may_leave = threading.Event(), threading.Event()

    def step():
        with lowtide.Budget():
            entered.set()
            may_leave.wait()

    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(step)
        entered.wait()
        with lowtide.Budget():
            may_leave.set()
            first.result()
    assert not _python_dispatch.is_in_torch_dispatch_mode()


def test_a_step_may_begin_while_another_thread_runs_optimizer_hooks():
    calls, budget = [], lowtide.Budget()
    handles = [
        register_optimizer_step_pre_hook(hook)
        for hook in (
            lambda *_: pool.submit(budget.__enter__).result() and None,
            lambda *_: calls.append(1),
        )
    ]
    with ThreadPoolExecutor(1) as pool:
        try:
            torch.optim.SGD([torch.ones(1, requires_grad=True)]).step()
        finally:
            pool.submit(budget.__exit__, None, None, None).result()
            for handle in handles:
                handle.remove()
    assert calls == [1]


def test_an_optimizer_hook_that_is_registered_in_a_step_outlasts_it():
    calls, optimizer = [], torch.optim.SGD([torch.ones(1, requires_grad=True)])
    with lowtide.Budget():
        handle = register_optimizer_step_pre_hook(lambda *_: calls.append(1))
    optimizer.step()
    handle.remove()
    optimizer.step()
    assert calls == [1]


@pytest.mark.cpu
def test_an_estimate_pretends_only_on_its_own_thread(monkeypatch):
    waits, graphs = [], []
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: waits.append(threading.get_ident()))
    sine = torch.compile(lambda x: x.sin(), backend=lambda graph, _: graphs.append(graph) or graph)

    # PyTorch 2.11 keeps a pointer into the first thread that uses fake tensors, which has to last.
    with FakeTensorMode():
        pass

    def observe():
        torch.cuda.synchronize()
        sine(torch.ones(2))
        return len(waits), len(graphs), torch.__future__.get_swap_module_params_on_conversion()

    def train(device):
        torch.ones(4, device=device)
        assert observe() == (0, 0, True)
        assert elsewhere(observe) == (1, 1, False)

    lowtide.estimate(train, capacity="1GiB")
