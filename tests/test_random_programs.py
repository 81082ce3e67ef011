"""Random programs with views and in-place writes give the plain step's bytes, or its error."""

import contextlib
import functools

import lowtide
import pytest
import torch
from harness import ON_MOCK, outcome, replay_forced
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch.nn import functional

VIEWS = [
    lambda a: a,
    lambda a: a.t(),
    lambda a: a.detach(),
    lambda a: a.data,
    lambda a: a[1].expand_as(a),
    lambda a: a.reshape(-1).view_as(a),
]


def half_written(a, b):
    result = torch.empty_like(a)
    result[:2], result[2:] = a[:2], b[2:]
    return result


def without_grad(a, b):
    with torch.no_grad():
        return a.mul_(0.5).add_(b.sum(0))


def kept(a, b):
    with lowtide.keep():
        return a * b


def swapped(a, b):
    a.data = b.data * 0.5
    return b


def hooked(a, b):
    a.register_hook(lambda gradient: gradient * b.data.sign())
    return a


def packed(a, b):
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.half, torch.Tensor.float):
        return a * b


class Marked(torch.Tensor):
    pass


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, result := a * b)
        return result

    @staticmethod
    def backward(ctx, gradient):
        return tuple(gradient * saved for saved in ctx.saved_tensors)


OPS = [
    lambda a, b: a,
    lambda a, b: a + b,
    lambda a, b: a * b,
    lambda a, b: a.sin(),
    lambda a, b: a.tanh(),
    lambda a, b: a @ b / len(a),
    lambda a, b: a.sort(0).values,
    lambda a, b: functional.dropout(a),
    lambda a, b: functional.layer_norm(a, a.shape[1:]),
    lambda a, b: a.clone().mul_(b),
    lambda a, b: a.add_(b * 1),
    lambda a, b: a.relu_(),
    lambda a, b: (a[:, 1].copy_(b[0] * 2), a)[1],
    lambda a, b: (a[::2].zero_(), a)[1],
    lambda a, b: (a.data.uniform_(), b)[1],
    lambda a, b: torch.add(a.detach(), 1, out=b.detach()),
    half_written,
    without_grad,
    kept,
    swapped,
    hooked,
    packed,
    Product.apply,
    lambda a, b: (a.as_subclass(Marked) * b).as_subclass(torch.Tensor),
    lambda a, b: a.as_subclass(Marked).sigmoid(),
]
# The mock takes several times as long for each.
PROGRAMS, SLOTS = 60 if ON_MOCK else 150, 5
slot, view = st.integers(0, SLOTS - 1), st.integers(0, len(VIEWS) - 1)
programs = st.lists(
    st.tuples(st.integers(0, len(OPS) - 1), slot, view, slot, view, slot), min_size=4, max_size=40
)


def execute(program, size, block, region, around_backward):
    """Runs `program`, and skips the lines that PyTorch rejects."""
    skipped = []
    leaves = [torch.randn(size, size, requires_grad=True) for _ in range(2)]
    outside = [torch.randn(size, size) for _ in range(2)]

    def forward():
        slots, loss = (
            [leaves[0] * 1, leaves[1] * 1, leaves[0] + leaves[1], *outside],
            leaves[0].sum(),
        )
        for line, (op, a, a_view, b, b_view, target) in enumerate(program):
            try:
                slots[target] = OPS[op](VIEWS[a_view](slots[a]), VIEWS[b_view](slots[b]))
            except RuntimeError:
                skipped.append(line)
            if line % 3 == 0:
                loss = loss + (slots[target] * 2).sin().sin().sum()
        return loss

    with block:
        loss = region(forward)
        try:
            with around_backward():
                loss.backward(retain_graph=True)
            loss.backward()
        except RuntimeError as error:
            assert not isinstance(error, lowtide.ReplayError)
            return str(error)[:60]
    return loss, [leaf.grad for leaf in leaves], outside, skipped


@contextlib.contextmanager
def noting_replay(replays):
    """Goes around backward, where no budget reports. No derivative here takes a sine."""
    with torch.autograd.profiler.profile() as run:
        yield
    replays.append(any(event.name() == "aten::sin" for event in run.kineto_results.events()))


# Outside tensors are copied at the first size and borrowed at the second.
@pytest.mark.parametrize("size", [4, 136])
@pytest.mark.parametrize("how", ["forced", "min", "checkpoint"])
def test_random_programs(size, how):
    replays = []

    @settings(
        max_examples=PROGRAMS,
        deadline=None,
        derandomize=True,
        database=None,
        phases=[Phase.generate],
    )
    @given(program=programs)
    def check(program):
        nothing = contextlib.nullcontext
        expected = outcome(execute, program, size, nothing(), lambda run: run(), nothing)
        if how == "checkpoint":
            noting = functools.partial(noting_replay, replays)
            found = outcome(execute, program, size, nothing(), lowtide.checkpoint, noting)
            assert found == expected
            return
        budget = lowtide.Budget(extra="min")
        with replay_forced() if how == "forced" else nothing():
            for _ in range(2 if how == "min" else 1):  # The second step follows a plan.
                assert (
                    outcome(execute, program, size, budget, lambda run: run(), nothing) == expected
                )
        replays.append(budget.last.recomputed_ops > 0)

    check()
    # Some programs save nothing, or fail. Unforced, a budget drops nothing of the first size.
    if (how, size) != ("min", 4):
        assert sum(replays) > PROGRAMS / 3
