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
from torch.jit import _script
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


class SetsGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return (x @ weight).neg()

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        weight.grad = x.t() @ -grad
        return -grad @ weight.t(), None


def test_a_function_gets_its_own_objects_back_if_recording_resumes_inside_it():
    x, budget = torch.randn(ROWS, 64, requires_grad=True), lowtide.Budget(extra=200 * MIB)
    for width in (8, 8, 8, 8, 2048):
        weight = torch.randn(64, width, requires_grad=True)
        with budget:
            SetsGradient.apply(x.sin(), weight).sum().backward()
        assert torch.equal(weight.grad, x.sin().t() @ torch.full((ROWS, width), -1.0))


class CheckpointsInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            x = ctx.saved_tensors[0].detach().requires_grad_()
            return torch.autograd.grad(lowtide.checkpoint(torch.sin, x), x, grad)


def test_recording_may_resume_inside_a_node(settled):
    tower, x, budget = settled
    with budget:
        CheckpointsInBackward.apply(tower(x)).backward()
    assert C._autograd._top_saved_tensors_default_hooks(True) is None


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_script_that_grows_is_caught_inside_its_call():
    def loop(h, turns: int):
        for _ in range(turns):
            h = h.sin()
        return h.sum()

    x, budget = torch.randn(MIB // 4, requires_grad=True), lowtide.Budget(extra=80 * MIB)
    scripted = _script.script(loop)
    with torch.jit.optimized_execution(False):
        for turns in (4, 4, 4, 4, 120):
            peak = peak_of(inside(budget, lambda n: scripted(x * 2, n).backward(), turns))
    assert peak <= 80 * MIB
