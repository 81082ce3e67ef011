"""`Budget` holds its limit, by PyTorch's own meters, and says what it did."""

import contextlib
import functools
import gc
import os
import subprocess
import sys
import textwrap

import lowtide
import pytest
import torch
from harness import MIB, ON_CPU, Plain, Tower, inside, outcome, peak_of, state_of
from lowtide._engine import session
from lowtide._torch import devices
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

pytestmark = pytest.mark.usefixtures("small_workspaces")
ROWS = 2048


def in_fresh_process(code, **environment):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **environment}
    command = [sys.executable, "-W", "error:lowtide", "-c", textwrap.dedent(code)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def assert_holds(train, share, steps=3, depth=8):
    """`train(tower, index)` is a step. It fits a share of its plain peak, and changes nothing."""
    peaks = {}

    def loop(block):
        tower = Tower(depth)
        peaks[block] = [peak_of(inside(block, train, tower, index)) for index in range(steps)]
        return state_of(tower)

    plain = contextlib.nullcontext()
    expected = Plain(loop, plain)
    limit = int(share * max(peaks[plain]))
    budget = lowtide.Budget(extra=limit)
    expected.assert_matches(outcome(loop, budget))
    assert max(peaks[budget]) <= limit
    assert budget.last.peak_bytes == pytest.approx(peaks[budget][-1], rel=0.01)
    assert budget.last.plain_peak_bytes == pytest.approx(peaks[plain][-1], rel=0.03)
    assert budget.last.peak_bytes <= budget.last.limit_bytes == limit
    # The floor is a limit to ask for, so on an accelerator it takes in the allocator's rounding.
    margin = 0 if ON_CPU else devices.Accelerator.jitter
    assert budget.last.floor_bytes <= min(budget.last.peak_bytes + margin, limit)
    return budget


@pytest.mark.parametrize("share", [0.8, 0.5, 0.25])
def test_the_limit_holds_from_the_first_step(share):
    depth = 8 if ON_CPU else 12  # An accelerator's margin would fill a quarter of the smaller step.
    budget = assert_holds(lambda it, _: it.train_on(torch.randn(ROWS, 64)), share, depth=depth)
    assert budget.last.recomputed_ops > 0
    assert "(planned)" in str(budget.last)


def test_accumulated_microbatches():
    assert_holds(lambda tower, _: [tower.train_on(torch.randn(ROWS, 64)) for _ in range(3)], 0.3)


def test_several_forwards_before_one_backward():
    assert_holds(
        lambda tower, _: sum(tower(torch.randn(ROWS, 64)) for _ in range(3)).backward(), 0.15
    )


def test_lengths_that_change_at_every_step():
    lengths = [500, 2000, 900, 2400, 2000, 1300, 2399]
    assert_holds(lambda tower, i: tower.train_on(torch.randn(lengths[i], 64)), 0.3, len(lengths))


def test_branches_that_change_at_every_step():
    def train(tower, index):
        x = torch.randn(ROWS, 64)
        for number, block in enumerate(tower.blocks):
            x = block(x) if number == 0 or (index + number) % 3 else x.tanh()
        x.square().mean().backward()

    assert_holds(train, 0.35, steps=7)


def test_autocast():
    def train(tower, _):
        x = torch.randn(ROWS, 64)
        with torch.autocast(x.device.type, torch.bfloat16):
            loss = tower(x)
        loss.backward()

    assert_holds(train, 0.4)


def test_a_depthwise_convolution_with_far_more_workspace_than_data():
    depthwise = nn.Conv2d(320, 320, 7, padding=3, groups=320)

    def train(tower, _):
        image = torch.randn(8, 3, 3, 320).permute(0, 3, 1, 2) * tower(torch.randn(ROWS, 64))
        depthwise(image).square().mean().backward()

    assert_holds(train, 0.6)


def test_a_retained_graph():
    def train(tower, _):
        loss = tower(torch.randn(ROWS, 64))
        loss.backward(retain_graph=True)
        loss.backward()

    assert_holds(train, 0.3)


def test_two_graphs_differentiated_in_turn():
    def train(tower, _):
        first, second = tower(torch.randn(ROWS, 64)), tower(torch.randn(ROWS, 64))
        second.backward()
        first.backward()

    assert_holds(train, 0.2)


def test_a_gradient_penalty():
    def train(tower, _):
        x = torch.randn(ROWS // 2, 64, requires_grad=True)
        (slope,) = torch.autograd.grad(tower(x), x, create_graph=True)
        slope.square().sum().backward()

    assert_holds(train, 0.8)


def test_checkpoint_regions_under_a_tighter_limit():
    def train(tower, _):
        x = torch.randn(ROWS, 64)
        for half in (tower.blocks[:4], tower.blocks[4:]):
            x = lowtide.checkpoint(nn.Sequential(*half), x)
        x.square().mean().backward()

    tower = Tower()
    limit = peak_of(lambda: train(tower, 0)) // 2
    budget = lowtide.Budget(extra=limit)
    assert max(peak_of(inside(budget, train, tower, 0)) for _ in range(2)) <= limit


@pytest.mark.parametrize("second_block", [False, True])
def test_a_graph_from_an_earlier_block_stays_small(second_block):
    tower, x, budget = Tower(9), torch.randn(ROWS, 64), lowtide.Budget(extra=12 * MIB)

    def step():
        with budget:
            loss = tower(x)
        with lowtide.Budget(extra=8 * MIB) if second_block else contextlib.nullcontext():
            loss.backward()

    assert peak_of(step) <= 22 * MIB < peak_of(lambda: tower.train_on(x)) / 2


@pytest.mark.parametrize("limit", [None, "auto", "8GiB"])
def test_a_step_that_fits_recomputes_nothing(limit):
    tower, budget = Tower(), lowtide.Budget(limit)
    for _ in range(2):
        with budget:
            tower.train_on(torch.randn(ROWS, 64))
        assert budget.last.recomputed_ops == 0
        assert budget.last.peak_bytes == budget.last.plain_peak_bytes < budget.last.limit_bytes


# Autograd's first op saves its inputs before the tape hears of it: a copy none, a layer norm three.
@pytest.mark.parametrize(
    ("opening", "saved"), [(lambda x: x.detach().requires_grad_().clone(), 0), (lambda x: x, 3)]
)
def test_a_step_that_keeps_fitting_easily_goes_unrecorded_until_it_grows(opening, saved):
    tower, x, budget = Tower(4), torch.randn(ROWS, 64), lowtide.Budget(extra=160 * MIB)
    records = []

    def train(forwards):
        loss = sum(tower(opening(x)) for _ in range(forwards))
        records.append(session.recorder().record_count())
        loss.backward()

    for _ in range(5):
        peak = peak_of(inside(budget, train, 1))
    assert [count > saved for count in records] == [True, True, True, False, False]
    assert budget.last.peak_bytes == pytest.approx(peak, rel=0.01)
    assert "blocks." in str(budget.last)
    assert budget.last.floor_bytes < 0.7 * peak
    assert len(budget.tradeoff()) > 3
    assert peak_of(inside(budget, train, 12)) <= 160 * MIB < peak_of(lambda: train(12))


def test_min_beats_per_block_checkpointing_within_three_forwards():
    tower, x, budget = Tower(24), torch.randn(ROWS, 64), lowtide.Budget(extra="min")

    def per_block():
        h = x
        for block in tower.blocks:
            h = torch.utils.checkpoint.checkpoint(block, h, use_reentrant=False)
        h.square().mean().backward()

    tower.train_on(x)
    theirs = peak_of(per_block)
    for share in (1, 0.6):
        assert peak_of(inside(budget, tower.train_on, x)) < share * theirs
        assert budget.last.recomputed_ops < 3.5 * 9 * 24


@pytest.mark.cpu
@pytest.mark.parametrize("hooked", [True, False])
def test_total_counts_older_tensors_and_adams_state(hooked):
    output = in_fresh_process(
        f"""
        import numpy as np, torch, lowtide
        from harness import MIB, Tower, peak_of

        ballast = torch.from_numpy(np.zeros(8 * MIB, np.uint8))
        tower, x = Tower(8, 256), torch.randn(512, 256)
        weights = sum(weight.nbytes for weight in tower.parameters())
        earlier = weights + x.nbytes + ballast.nbytes
        optimizer = torch.optim.AdamW(tower.parameters())
        budget = lowtide.Budget(limit := earlier + 3 * weights + 12 * MIB)

        def step():
            with budget:
                tower.train_on(x)
                optimizer.step()
                optimizer.zero_grad()

        for index in range(3):
            peak = earlier + (2 * weights if index else 0) + peak_of(step)
            assert peak <= limit, (index, peak, limit)
            assert abs(budget.last.peak_bytes / peak - 1) < {0.005 if hooked else 0.1}
            assert bool(budget.last.recomputed_ops) == bool(index)
        print(budget.last)
        """,
        LOWTIDE_NO_HOOK=str(int(not hooked)),
    )
    assert ("op outputs only" in output) != (hooked and sys.platform == "linux")


def test_a_length_just_below_a_measured_one_follows_its_plan():
    tower, budget = Tower(), lowtide.Budget(extra=16 * MIB)
    tower.train_on(torch.randn(8, 64))
    planned = []
    for length in (2000, 1950, 1900, 1000, 980, 2100):
        assert peak_of(inside(budget, tower.train_on, torch.randn(length, 64))) <= 16 * MIB
        planned.append("(planned)" in str(budget.last))
    assert planned == [False, True, True, False, True, False]


@pytest.mark.cpu
def test_masks_are_packed_rather_than_drawn_again():
    x = torch.randn(MIB // 4, requires_grad=True)

    def step(block):
        x.grad = None
        with block:
            h = x
            for _ in range(24):
                h = nn.functional.dropout(h, 0.01)
            h.sum().backward()
        return x.grad

    expected, budget = outcome(step, contextlib.nullcontext()), lowtide.Budget(extra=8 * MIB)
    for _ in range(3):
        assert peak_of(lambda: step(budget)) <= 8 * MIB
        assert outcome(step, budget) == expected
        # Unpacking is one op. Drawing a mask is three.
        assert 16 <= budget.last.recomputed_ops <= 24


@pytest.mark.cpu
def test_a_mask_that_is_read_before_it_is_saved_costs_no_more():
    weights = [(torch.randn(128, 128) / 11).requires_grad_() for _ in range(10)]
    x = torch.randn(2048, 128)

    def layer(h, weight, reads_first):
        mask = (h := h @ weight) > 0
        if reads_first:
            return (mask.float() + h.masked_fill(mask, 0.1)).tanh()
        return (h.masked_fill(mask, 0.1) + mask.float()).tanh()

    def step(reads_first):
        h = functools.reduce(functools.partial(layer, reads_first=reads_first), weights, x)
        torch.autograd.grad(h.sum(), weights)

    def planned_peak(reads_first):
        budget = lowtide.Budget(extra="min")
        return [peak_of(inside(budget, step, reads_first)) for _ in range(3)][-1]

    # Plans go by measured times, so either may keep the bits of every mask, and the other none.
    bits_of_masks = len(weights) * x.numel() // 8
    assert planned_peak(True) <= planned_peak(False) + bits_of_masks + devices.Cpu.jitter


def test_the_tradeoff_predicts_peaks_without_running_a_step():
    tower, x, budget = Tower(), torch.randn(ROWS, 64), lowtide.Budget(extra="1GiB")
    with pytest.raises(RuntimeError, match="no whole step"):
        budget.tradeoff()
    for _ in range(2):
        inside(budget, tower.train_on, x)()
    choices = budget.tradeoff()
    peaks, slowdowns = [it.peak_bytes for it in choices], [it.slowdown for it in choices]
    assert len(choices) > 5
    assert peaks == sorted(set(peaks), reverse=True)
    assert slowdowns == sorted(slowdowns)
    assert peaks[0] == pytest.approx(budget.last.plain_peak_bytes, rel=0.01)
    assert f"Budget(extra={choices[3].limit_bytes})" in str(choices)
    measured = []
    for choice in choices[1:-1:3]:
        step = inside(lowtide.Budget(extra=choice.limit_bytes), tower.train_on, x)
        measured.append([peak_of(step) for _ in range(3)][-1])
        assert 0.95 * choice.peak_bytes <= measured[-1] <= choice.limit_bytes
    assert measured == sorted(measured, reverse=True)


def test_the_report_names_modules_and_echoes_the_bytes():
    tower, budget = Tower(), lowtide.Budget(extra="20 MB")
    assert budget.last is None
    with budget:
        tower.train_on(torch.randn(ROWS, 64))
    text = str(budget.last)
    assert len(text.splitlines()) < 16
    for words in (
        "20000000 bytes",
        "of the plain peak",
        "slowdown",
        "blocks.",
        "saved for backward",
    ):
        assert words in text


@pytest.mark.parametrize("kind", ["extra", "total"])
def test_an_impossible_limit_raises_with_a_floor_that_works(kind):
    tower, x = Tower(), torch.randn(ROWS, 64)
    optimizer = torch.optim.SGD(tower.parameters(), lr=0.1)
    before = outcome(lambda: list(tower.parameters()))

    def step(budget):
        optimizer.zero_grad()
        gc.collect()
        with budget:
            tower.train_on(x)
            optimizer.step()

    with pytest.raises(lowtide.BudgetError) as caught:
        step(lowtide.Budget(**{kind: "1MiB"}, host=0))
    floor, message = caught.value.floor_bytes, str(caught.value)
    assert isinstance(caught.value, torch.OutOfMemoryError)
    assert not caught.value.floor_is_lower_bound
    for words in ("out of memory", f"{kind}={floor}", "blocks.", "zero the gradients"):
        assert words in message
    assert outcome(lambda: list(tower.parameters())) == before
    del caught

    with pytest.raises(lowtide.BudgetError):
        # An accelerator's floor includes a margin for the allocator's rounding.
        margin = 0 if x.is_cpu else devices.require(x.device).jitter
        step(lowtide.Budget(**{kind: floor - margin - MIB}, host=0))
    enough = lowtide.Budget(**{kind: floor}, host=0)
    for _ in range(2):
        step(enough)
        assert enough.last.peak_bytes <= floor


def test_the_step_after_an_error_works():
    tower, budget = Tower(), lowtide.Budget(extra="6MiB")
    with pytest.raises(lowtide.BudgetError), budget:
        tower.train_on(torch.randn(4 * ROWS, 64))
    assert budget.last.floor_bytes > budget.last.limit_bytes
    tower.zero_grad()
    assert peak_of(inside(budget, tower.train_on, torch.randn(ROWS // 4, 64))) <= 6 * MIB


def test_a_forward_that_does_not_fit_raises_a_lower_bound():
    with pytest.raises(lowtide.BudgetError, match="a lower bound") as caught:  # noqa: SIM117
        with lowtide.Budget(extra="1MiB"):
            loss = Tower()(torch.randn(ROWS, 64))
    assert caught.value.floor_is_lower_bound
    assert caught.value.floor_bytes > 4 * MIB
    del loss, caught


def test_optimizer_state_that_cannot_fit_raises_before_the_update():
    layer = nn.Linear(1024, 1024)
    optimizer, before = torch.optim.Adam(layer.parameters()), layer.weight.detach().clone()
    budget = lowtide.Budget(extra="10MiB", host=0)
    with pytest.raises(lowtide.BudgetError, match="optimizer step") as caught, budget:
        layer(torch.ones(1, 1024)).sum().backward()
        optimizer.step()
    assert caught.value.floor_bytes >= 12 * MIB
    assert torch.equal(layer.weight, before)
    assert not optimizer.state


def test_an_update_that_overshoots_is_reported_and_the_next_is_refused():
    weight, budget = torch.ones(8, requires_grad=True), lowtide.Budget(extra="1MiB")

    def step():
        with budget:
            weight.sum().backward()
            weight.data -= torch.ones(MIB).mean()

    with pytest.warns(RuntimeWarning, match="passed its limit"):
        step()
    assert budget.last.peak_bytes >= 4 * MIB
    assert "OVERSHOOT" in str(budget.last)
    with pytest.raises(lowtide.BudgetError, match="optimizer step"):
        step()
    assert weight.sum() == 0


def test_unforeseen_backward_workspace_overshoots_once():
    class Hungry(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad * grad.new_ones(16 * MIB // 4)[0]

    tower, x, budget = Tower(), torch.randn(ROWS, 64), lowtide.Budget(extra=24 * MIB)
    step = inside(budget, lambda: Hungry.apply(tower(x)).backward())
    with pytest.warns(RuntimeWarning, match="passed its limit"):
        assert peak_of(step) == pytest.approx(budget.last.peak_bytes, rel=0.01)
    assert budget.last.peak_bytes > 24 * MIB
    assert peak_of(step) <= 24 * MIB


def hungry_step(tower, budget, rows, workspace):
    """Its backward takes `workspace` bytes that no estimate foresees."""

    class Hungry(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sin()

        @staticmethod
        def backward(ctx, grad):
            return grad * grad.new_ones(workspace // 4)[0] * ctx.saved_tensors[0].cos()

    x, blocks = torch.randn(rows, 64), nn.Sequential(*tower.blocks)
    return inside(budget, lambda: Hungry.apply(blocks(x)).sum().backward())


def test_a_workspace_that_was_unforeseen_is_foreseen_at_the_next_shape():
    tower, budget = Tower(), lowtide.Budget(extra=28 * MIB)
    with pytest.warns(RuntimeWarning, match="passed its limit"):
        hungry_step(tower, budget, ROWS, 14 * MIB)()
    assert peak_of(hungry_step(tower, budget, ROWS * 8 // 7, 16 * MIB)) <= 28 * MIB


def test_overshoots_at_two_new_shapes_in_a_row_are_no_reason_to_refuse():
    tower, budget = Tower(), lowtide.Budget(extra=28 * MIB)
    for rows, workspace in [(ROWS, 12 * MIB), (ROWS + 8, 18 * MIB)]:
        step = hungry_step(tower, budget, rows, workspace)
        with pytest.warns(RuntimeWarning, match="passed its limit"):
            step()
    assert peak_of(step) <= 28 * MIB


@pytest.mark.parametrize("where", ["op", "forward", "backward"])
@pytest.mark.parametrize("kind", [ValueError, KeyboardInterrupt])
def test_exceptions_pass_through_and_the_next_step_works(where, kind):
    def fail(*_):
        if where == "op":
            with contextlib.suppress(RuntimeError):
                (tower.blocks[0].up.weight * 2).add_(torch.ones(3))
        raise kind

    tower, budget = Tower(), lowtide.Budget(extra=12 * MIB)
    block = tower.blocks[4]
    register = (
        block.register_full_backward_hook if where == "backward" else block.register_forward_hook
    )
    with register(fail), pytest.raises(kind), budget:
        tower.train_on(torch.randn(ROWS, 64))
    assert peak_of(inside(budget, tower.train_on, torch.randn(ROWS, 64))) <= 12 * MIB


@pytest.mark.parametrize(
    ("limit", "expected"),
    [
        ("4GiB", 4 * 2**30),
        ("4 GB", 4 * 10**9),
        ("3.83G", 3_830_000_000),
        ("500mb", 5 * 10**8),
        (2**31, 2**31),
        (512, 512),
        (1e9 / 3, 333_333_333),
    ],
)
def test_sizes(limit, expected):
    with lowtide.Budget(extra=limit) as budget:
        pass
    assert budget.last.limit_bytes == expected


@pytest.mark.parametrize(
    ("arguments", "kind", "words"),
    [
        ({"total": "lots"}, ValueError, "total: .* is not a size"),
        ({"total": "24"}, ValueError, "24 has no unit"),
        ({"extra": 0}, ValueError, "extra: 0 is out of range"),
        ({"extra": -5}, ValueError, "out of range"),
        ({"total": 0.6}, ValueError, "not a size"),
        ({"total": float("nan")}, ValueError, "not a size"),
        ({"total": 10**30}, ValueError, "out of range"),
        ({"total": True}, TypeError, "total must be"),
        ({"total": [4]}, TypeError, "not list"),
        ({"total": 1, "extra": 1}, ValueError, "not both"),
        ({"device": "gpu"}, ValueError, "device: 'gpu'"),
        ({"device": "cuda:99"}, ValueError, "on this machine"),
        ({"device": "meta"}, ValueError, "not a CPU, CUDA or MPS"),
    ],
)
def test_bad_arguments(arguments, kind, words):
    with pytest.raises(kind, match=f"(?s){words}.*help: "):
        lowtide.Budget(**arguments)


@pytest.mark.parametrize("limit", [1, 24, 1000])
def test_a_small_number_that_does_not_fit_gets_a_hint(limit):
    tower = Tower(1)
    with pytest.raises(lowtide.BudgetError) as caught, lowtide.Budget(limit):
        tower.train_on(torch.randn(64, 64))
    assert (f'help: write "{limit}GiB"' in str(caught.value)) == (limit == 24)


def test_budgets_do_not_nest():
    with lowtide.Budget() as outer:
        for inner in (outer, lowtide.Budget()):
            with pytest.raises(RuntimeError, match="do not nest"), inner:
                pass
        Tower(1).train_on(torch.randn(4, 64))
    assert outer.last.peak_bytes > 0


def test_the_off_switch(monkeypatch):
    monkeypatch.setenv("LOWTIDE_DISABLE", "1")
    tower, x = Tower(), torch.randn(ROWS, 64)

    def train():
        with lowtide.Budget(1), lowtide.keep():
            assert torch._C._len_torch_dispatch_stack() == 0
            tower.train_on(x)

    assert peak_of(train) > 40 * MIB


@pytest.mark.cpu
@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_forked_data_loader_workers():
    tower = Tower(1)
    with lowtide.Budget(extra="64MiB") as budget:
        for batch in torch.utils.data.DataLoader(torch.randn(64, 64), 16, num_workers=2):
            tower.train_on(batch)
    assert budget.last.peak_bytes > 0


def test_a_graph_that_outlives_its_block_holds_nothing_once_it_dies():
    layer, x = nn.Linear(64, 64), torch.randn(4096, 64)
    with lowtide.Budget():
        h = layer(x).tanh()
    storage = StorageWeakRef(h.untyped_storage())
    del h
    assert storage.expired()


@pytest.mark.parametrize("is_attached", [False, True])
@pytest.mark.parametrize("where", ["forward", "backward"])
def test_running_out_of_memory_is_a_budget_error_that_holds_nothing(where, is_attached):
    made = []

    def run_out(*_):
        raise torch.OutOfMemoryError("no room")

    class Model(nn.Linear):
        def forward(self, x):
            h = super().forward(x).tanh()
            made.append(StorageWeakRef(h.untyped_storage()))
            if where == "forward":
                run_out()
            h.register_hook(run_out)
            return h.sum()

    model, budget, message = Model(64, 64), lowtide.Budget(), ""
    gc.disable()
    try:
        with budget.attach(model) if is_attached else budget:
            model(torch.randn(4096, 64)).backward()
    except lowtide.BudgetError as error:
        message = str(error)
    finally:
        # An accelerator's backward raises before autograd's thread has let go of its graph.
        torch.ones(1, requires_grad=True).sum().backward()
        is_freed = made[0].expired()
        gc.enable()
    assert "the device ran out of memory" in message
    assert is_freed
