"""A step that keeps to its plan records only what that replays, and holds its limit regardless."""

import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor

import lowtide
import mockcuda
import pytest
import torch
from faults import flip_two_signs, on_its_second_run
from harness import Tower, inside, outcome, peak_of
from lowtide._engine import session

pytestmark = pytest.mark.usefixtures("small_workspaces")
ROWS = 2048


class Steps:
    def __init__(self, rows=ROWS, depth=8, width=64, **options):
        torch.manual_seed(0)
        self.tower, self.head = Tower(depth, width), torch.nn.Linear(width, width)
        self.x = torch.randn(rows, width)
        self.run()
        self.limit = int(0.75 * peak_of(self.run))
        self.budget = lowtide.Budget(extra=self.limit, **options)
        self.records = []

    def run(self, forwards=1, finish=lambda loss: loss.backward()):
        self.tower.zero_grad()
        self.head.zero_grad()
        loss = sum(self.tower(self.head(self.x)) for _ in range(forwards))
        if session.is_in_block():
            self.records.append(session.recorder().record_count())
        finish(loss)

    def assert_holds(self, **changes):
        def step(block):
            peaks.append(peak_of(inside(block, lambda: self.run(**changes))))
            return [it.grad for it in (*self.tower.parameters(), *self.head.parameters())]

        peaks = []
        assert outcome(step, contextlib.nullcontext()) == outcome(step, self.budget)
        assert peaks[1] <= self.limit

    def repeat(self, count):
        for _ in range(count):
            with self.budget:
                self.run()


@pytest.fixture
def lean():
    steps = Steps()
    steps.repeat(4)
    steps.whole = steps.budget.last
    steps.assert_holds()
    assert steps.records[-1] < 0.8 * steps.records[-2]
    return steps


def test_it_reports_what_a_recorded_step_does(lean):
    for name in ("peak_bytes", "plain_peak_bytes", "recomputed_ops", "floor_bytes", "slowdown"):
        assert getattr(lean.budget.last, name) == getattr(lean.whole, name), name
    assert lean.budget.last.recomputed_ops > 0 == lean.budget.last.host_bytes


def twice(loss):
    loss.backward(retain_graph=True)
    loss.backward()


def beside_a_large_tensor(loss, size=ROWS * 1024):
    ballast = torch.zeros(size)
    loss.backward()
    del ballast


@pytest.mark.parametrize(
    "changes", [{"forwards": 2}, {"finish": twice}, {"finish": beside_a_large_tensor}]
)
def test_what_was_not_recorded_leaves_the_device_if_its_room_is_needed(lean, changes):
    lean.assert_holds(**changes)
    assert lean.budget.last.host_bytes > 0
    assert not lowtide._native.offload.is_in_use()
    lean.assert_holds(**changes)
    lean.repeat(6)
    assert lean.records[-1] > lean.records[4]
    assert lean.budget.last.host_bytes == 0


def test_small_values_leave_too():
    steps = Steps(rows=240, depth=80, width=16)
    steps.repeat(5)
    assert steps.records[-1] < steps.records[-2]
    steps.assert_holds(finish=functools.partial(beside_a_large_tensor, size=steps.limit // 8))
    assert steps.budget.last.host_bytes > 0


class Identity(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class Unknown(Identity):
    @staticmethod
    def backward(ctx, gradient):
        return gradient + torch.zeros(ROWS, 1024).sum()


def test_new_custom_code_is_given_all_the_room(lean):
    lean.assert_holds(finish=lambda loss: Unknown.apply(loss).backward())


def test_custom_code_at_another_length_sends_nothing():
    steps = Steps()
    steps.tower.blocks[3].register_forward_hook(lambda _, __, result: Identity.apply(result))
    steps.repeat(7)
    assert steps.records[-1] < steps.records[3]
    steps.x = steps.x[:-8]
    steps.repeat(1)
    assert steps.budget.last.host_bytes == 0


def test_another_thread_finds_its_own_lines(lean):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lean.repeat, 1).result()
    assert lean.records[-1] == lean.records[3]


def test_every_op_is_recorded_where_nothing_could_leave():
    steps = Steps(host=0)
    steps.repeat(6)
    assert steps.records[-1] == steps.records[3]


def test_a_hook_on_a_weight_that_no_recorded_op_reads_gets_no_wrong_gradient(lean):
    calls = []
    lean.head.weight.register_post_accumulate_grad_hook(calls.append)
    fault = mockcuda.planted(torch.ops.aten.gelu.default, on_its_second_run(flip_two_signs))
    with fault, pytest.raises(lowtide.ReplayError, match=r"harness\.py"):
        lean.repeat(1)
    assert calls == []
