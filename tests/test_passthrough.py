"""What goes past the recorder: views, and every op of a step that is known to fit."""

import contextlib
import sys

import lowtide
import pytest
import torch
import torch.utils.checkpoint
from harness import MIB, Tower, inside, outcome, peak_of
from lowtide._compat import C, may_hook
from lowtide._engine import session
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

pytestmark = pytest.mark.usefixtures("small_workspaces")
needs_hooks = pytest.mark.skipif(sys.platform != "linux" or not may_hook(), reason="no hooks")
ROWS = 2048


class Names(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(func.__name__)
        return func(*args, **(kwargs or {}))


@pytest.fixture
def met(monkeypatch):
    """The ops that come to the recorder."""
    names, real = [], session.Recorder.__torch_dispatch__

    def dispatch(self, func, *rest):
        names.append(func.__name__)
        return real(self, func, *rest)

    monkeypatch.setattr(session.Recorder, "__torch_dispatch__", dispatch)
    return names


@pytest.fixture
def settled():
    """A model, its input, and a budget whose next step goes unrecorded."""
    tower, x = Tower(4), torch.randn(ROWS, 64)
    budget = lowtide.Budget(extra=160 * MIB)
    for _ in range(3):
        inside(budget, tower.train_on, x)()
    return tower, x, budget


@needs_hooks
def test_views_go_past_the_recorder_but_not_past_another_mode(met):
    x = torch.randn(4, 6, requires_grad=True)
    with lowtide.Budget():
        del met[:]
        x.view(6, 4).t()[1:, 0].unsqueeze(0).expand(2, 3).sin()
        assert met == ["sin.default"]
        with Names() as names:
            x.view(6, 4).t()
    assert names.seen == ["view.default", "t.default"]


def test_a_view_of_a_subclass_still_reaches_its_handler():
    x = TwoTensor(torch.randn(4, 6), torch.randn(4, 6))
    with lowtide.Budget():
        turned = x.t()[1]
    assert torch.equal(turned.b, x.b[:, 1])


def test_a_view_that_raises_leaves_the_recorder_on(met):
    x = torch.randn(4, 6, requires_grad=True)
    with lowtide.Budget():
        with pytest.raises(RuntimeError, match="invalid for input of size 24"):
            x.view(5, 5)
        x.sin()
    assert met[-1] == "sin.default"


@needs_hooks
def test_a_step_that_fits_meets_neither_the_mode_nor_the_hooks(settled, met):
    tower, x, budget = settled
    with budget:
        loss = tower(x)
        assert C._autograd._top_saved_tensors_default_hooks(True) is None
        assert len(met) <= 2
        with Names() as names:
            x.sin().t()
        loss.backward()
        assert C._autograd._top_saved_tensors_default_hooks(True) is not None
    assert names.seen == ["sin.default", "t.default"]


@torch.library.custom_op("passthrough::counted", mutates_args=())
def counted(x: torch.Tensor) -> torch.Tensor:
    with Names() as names:
        x.cos().t()
    return x.new_tensor(len(names.seen))


def test_a_mode_inside_an_op_that_goes_past_sees_its_ops(settled):
    tower, x, budget = settled
    with budget:
        loss = tower(x)
        assert counted(x[:2]) == 2
        loss.backward()


def under_hooks(tower, x):
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda it: it):
        return tower(x)


@pytest.mark.parametrize(
    "second",
    [
        lambda tower, x: tower(x),
        under_hooks,
        lambda tower, x: torch.utils.checkpoint.checkpoint(tower, x, use_reentrant=False),
        lambda tower, x: lowtide.checkpoint(tower, x),
        lambda tower, x: torch.func.grad(lambda it: (it * it).sin().sum())(x).sum(),
    ],
)
def test_recording_resumes_wherever_a_step_grows(settled, second):
    tower, x, budget = settled

    def train():
        tower.zero_grad()
        (tower(x) + second(tower, x) + sum(tower(x) for _ in range(10))).backward()

    def step(block):
        peaks.append(peak_of(inside(block, train)))
        return [it.grad for it in tower.parameters()]

    peaks = []
    assert outcome(step, contextlib.nullcontext()) == outcome(step, budget)
    assert peaks[1] <= 160 * MIB < peaks[0]


def test_an_error_in_an_unrecorded_step_leaves_no_trace(settled):
    tower, x, budget = settled
    with pytest.raises(RuntimeError, match="cannot be multiplied"), budget:
        tower(x)
        x @ x
    assert C._autograd._top_saved_tensors_default_hooks(True) is None
    assert not C._dispatch_tls_local_include_set().has(C.DispatchKey.Python)
    assert peak_of(inside(budget, lambda: sum(tower(x) for _ in range(12)).backward())) <= 160 * MIB
