"""Steps that are known to fit go past the recorder, and are caught if they grow."""

import contextlib

import lowtide
import pytest
import torch
from harness import Tower, inside, outcome, peak_of
from lowtide._engine import session
from offloading import is_offloaded
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.usefixtures("small_workspaces")
ROWS = 4096
SIZES = [ROWS // 8, ROWS // 3, ROWS, ROWS * 3 // 2, ROWS * 2]


class Steps:
    """A tower behind a first op that is the same for any batch, as a cast of a weight is."""

    def __init__(self, **options):
        torch.manual_seed(0)
        self.tower, self.gain = Tower(8), torch.ones(64, requires_grad=True)
        self.tables = {it: torch.randn(it, 64) for it in SIZES}
        self.run()
        self.limit = int(1.25 * peak_of(self.run))
        self.budget = lowtide.Budget(extra=self.limit, **options)
        self.were_recorded = []

    def run(self, rows=ROWS, forwards=1, finish=lambda steps, loss: loss):
        self.tower.zero_grad()
        self.gain.grad, gain = None, self.gain.clone()
        loss = sum(self.tower(self.tables[rows] * gain) for _ in range(forwards))
        if session.is_in_block():
            self.were_recorded.append(session.recorder().record_count() > 0)
        finish(self, loss).backward()

    def assert_holds(self, **sizes):
        def step(block):
            peaks.append(peak_of(inside(block, lambda: self.run(**sizes))))
            return [it.grad for it in self.tower.parameters()]

        peaks = []
        assert outcome(step, contextlib.nullcontext()) == outcome(step, self.budget)
        assert peaks[1] <= self.limit


@pytest.fixture
def passing():
    steps = Steps()
    for _ in range(4):
        steps.assert_holds()
    assert steps.were_recorded == [True, True, True, False]
    return steps


def test_smaller_steps_go_unrecorded_too(passing):
    passing.assert_holds(rows=ROWS // 3)
    assert not passing.were_recorded[-1]
    assert passing.budget.last.slowdown == 0


def test_a_larger_batch_is_caught_before_much_is_saved(passing):
    passing.assert_holds(rows=ROWS * 2)
    assert passing.budget.last.recomputed_ops > 0 == passing.budget.last.host_bytes


def test_what_was_saved_leaves_the_device_if_a_step_grows_late(passing):
    passing.assert_holds(forwards=3)
    assert passing.budget.last.host_bytes > 0
    assert not is_offloaded(passing.tables[ROWS])
    assert not lowtide._native.offload.is_in_use()
    passing.assert_holds(forwards=3)


def with_penalty(steps, loss):
    last = steps.tower.blocks[-2].up.weight
    (gradient,) = torch.autograd.grad(loss, last, create_graph=True)
    return loss + gradient.square().sum()


def with_reentrant_checkpoint(steps, loss):
    return checkpoint(lambda it: steps.tower(steps.tables[ROWS] * it), loss, use_reentrant=True)


@pytest.mark.parametrize("finish", [with_penalty, with_reentrant_checkpoint])
def test_another_kind_of_backward_is_watched(passing, finish):
    passing.assert_holds(finish=finish)


def test_one_late_op_that_is_larger_than_the_spare_room_stays_within_the_limit(passing):
    passing.assert_holds(finish=lambda _, loss: loss.expand(passing.limit // 12).sin().mean())


def test_a_step_that_has_grown_has_to_fit_for_longer(passing):
    passing.assert_holds(rows=ROWS * 3 // 2)
    del passing.were_recorded[:]
    for _ in range(25):
        with passing.budget:
            passing.run(rows=ROWS // 8)
    assert passing.were_recorded == [True] * 24 + [False]


def test_a_tight_step_is_recorded_where_nothing_could_leave():
    steps = Steps(host=0)
    for _ in range(4):
        steps.assert_holds()
    assert all(steps.were_recorded)
    steps.assert_holds(forwards=3)
