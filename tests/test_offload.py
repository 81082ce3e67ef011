"""Training with weights, gradients and state off the device: on disk for the CPU, and in host
memory for CUDA."""

import contextlib
import copy
import functools
import gc
import io
import os
import warnings

import lowtide
import pytest
import torch
from harness import DEVICE, MIB, ON_CPU, Plain, outcome
from lowtide._torch import devices
from offloading import Net, assert_offloads, in_use, is_offloaded, tight, train
from torch import optim
from torch.utils.checkpoint import checkpoint

pytestmark = [
    pytest.mark.skipif(DEVICE == "mps", reason="MPS offloads only saved tensors"),
    pytest.mark.usefixtures("small_workspaces"),
]

OPTIMIZERS = {
    "fused AdamW": lambda it: optim.AdamW(it, fused=True),
    "foreach Adam": lambda it: optim.Adam(it, foreach=True, amsgrad=True),
    "looping RMSprop": lambda it: optim.RMSprop(it, 1e-4, foreach=False, momentum=0.5),
    "foreach SGD": lambda it: optim.SGD(it, 0.1, momentum=0.9, foreach=True),
    "Adafactor": lambda it: optim.Adafactor(it, foreach=True),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_gives_the_same_bits_below_the_size_of_the_weights(name, tiers):
    attaches = name.startswith("foreach")
    budget = assert_offloads(tiers, optimizer=OPTIMIZERS[name], attaches=attaches)
    assert budget.last.peak_bytes <= budget.last.limit_bytes < budget.last.plain_peak_bytes / 2


def test_a_scaler_accumulation_and_an_average_give_the_same_bits(tiers):
    assert_offloads(tiers, steps=2, micro_batches=2, scales=True, averages=True)


def test_a_closure_and_an_update_outside_the_block(tiers):
    def run(budget):
        model = Net()
        first, second = (optim.AdamW(it.parameters()) for it in (model.head, model.layers))
        with budget().attach(model) if budget else contextlib.nullcontext():
            for _ in range(2):
                model.zero_grad()
                second.step(lambda: model().backward())
        first.step()
        return model.state_dict(), second.state_dict()["state"]

    Plain(run, None).assert_matches(outcome(run, tight(tiers)))


def test_offloaded_tensors_are_read_and_written_like_any_other(tiers, tmp_path):
    def run(budget):
        model = Net()
        block = budget() if budget else contextlib.nullcontext()
        optimizer = optim.AdamW(model.parameters())
        train(model, optimizer, block, steps=1)
        assert not budget or any(map(is_offloaded, model.parameters()))
        torch.save((model.state_dict(), optimizer.state_dict()), saved := io.BytesIO())
        twin = copy.deepcopy(model)
        for weight in model.parameters():
            weight.data.mul_(0.5)
        with torch.no_grad():
            halved = model()
        train(model, optimizer, block, steps=1)
        trained = [it.detach().cpu().clone() for it in model.parameters()]
        weights, state = torch.load(io.BytesIO(saved.getvalue()))
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
        del weights, state
        twin = twin.cpu().state_dict()
        return halved, trained, twin, model.state_dict()

    Plain(run, None).assert_matches(outcome(run, lambda: lowtide.Budget("min", **named(tiers))))


def named(tiers):
    return tiers or {"host": "1GiB"}


def test_a_hook_may_update_weights_behind_autograds_back(tiers):
    def descend(weight):
        weight.data.sub_(weight.grad, alpha=0.1)
        weight.grad = None

    def run(budget):
        model = Net(is_tied=False)
        for weight in model.parameters():
            weight.register_post_accumulate_grad_hook(descend)
        block = budget() if budget else contextlib.nullcontext()
        for _ in range(3):
            with block:
                model().backward()
        return model.state_dict()

    Plain(run, None).assert_matches(outcome(run, tight(tiers)))


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_gradients_leave_under_pytorchs_checkpoint(is_reentrant, tiers):
    def run(budget):
        model = Net(is_tied=False)
        for layer in model.layers[1:]:
            layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=is_reentrant)
        train(
            model,
            optim.SGD(model.parameters()),
            budget() if budget else contextlib.nullcontext(),
            steps=2,
        )
        return model.state_dict()

    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        Plain(run, None).assert_matches(outcome(run, tight(tiers)))


def test_a_weight_that_is_written_between_two_uses_is_read_anew(tiers):
    def run(budget):
        model = Net().requires_grad_(False)
        model.head.requires_grad_()
        block = budget() if budget else contextlib.nullcontext()
        for _ in range(3):
            with block:
                x = model.head(torch.ones(4, 256))
                with torch.no_grad():
                    for layer, following in zip(model.layers, model.layers[1:], strict=False):
                        following.weight.mul_(layer(x).mean().tanh() + 1)
                x.sum().backward()
        return model.state_dict()

    Plain(run, None).assert_matches(outcome(run, tight(tiers)))


def test_a_weight_whose_address_is_held_stays(tiers):
    model = Net()
    first, second = (it.weight for it in model.layers[1:3])
    held = torch.utils.dlpack.to_dlpack(first.detach())
    array = second.detach().numpy() if ON_CPU else None
    with lowtide.Budget("min", **named(tiers)):
        model().backward()
    assert is_offloaded(model.layers[3].weight)
    assert torch.from_dlpack(held).data_ptr() == first.data_ptr()
    assert array is None or array.ctypes.data == second.data_ptr()


def test_an_extra_limit_moves_only_what_the_step_makes(tiers):
    def run(block):
        model = Net()
        train(model, optim.AdamW(model.parameters()), block, steps=1)
        assert not any(map(is_offloaded, model.parameters()))
        return model.state_dict()

    budget = lowtide.Budget(extra=(2 if ON_CPU else 7) * MIB, **tiers)
    Plain(run, contextlib.nullcontext()).assert_matches(outcome(run, budget))
    # The state alone takes 12 MiB.
    assert budget.last.host_bytes + budget.last.disk_bytes > 12 * MIB - budget.last.limit_bytes
    assert budget.last.peak_bytes <= budget.last.limit_bytes


@pytest.mark.parametrize("tier", ["usual", "disk"])
def test_saved_tensors_that_cannot_be_recomputed_leave(tier, tiers, tmp_path):
    def run(block):
        x = torch.randn(256, 1024, requires_grad=True)
        for _ in range(3):
            with block:
                with lowtide.keep():
                    y = x
                    for _ in range(24):
                        y = y.sin()
                y.sum().backward()
        return x.grad

    options = tiers if tier == "usual" else {"host": 0, "disk": tmp_path}
    budget = lowtide.Budget(extra=12 * MIB, **options)
    Plain(run, contextlib.nullcontext()).assert_matches(outcome(run, budget))
    moved = budget.last.disk_bytes if "disk" in options else budget.last.host_bytes
    assert moved >= 12 * MIB >= budget.last.peak_bytes
    assert os.listdir(tmp_path) == []


def test_a_plan_moves_what_is_slower_to_recompute(tiers, monkeypatch):
    gc.collect()
    monkeypatch.setattr(devices.require(torch.get_default_device()), "link_speed", 500.0)

    def run(block):
        x, weight = torch.randn(128, 512, requires_grad=True), torch.randn(512, 512) / 16
        for _ in range(4):
            with block:
                y = x
                for _ in range(48):
                    y = (y @ weight).sin() + y / 2
                y.sum().backward()
        return x.grad

    budget = lowtide.Budget(extra=(5 if ON_CPU else 10) * MIB, **named(tiers))
    Plain(run, contextlib.nullcontext()).assert_matches(outcome(run, budget))
    # The products take 12 MiB.
    assert budget.last.host_bytes + budget.last.disk_bytes > 4 * MIB
    assert budget.last.peak_bytes <= budget.last.limit_bytes
    moved = [it.host_bytes + it.disk_bytes for it in budget.tradeoff()]
    assert moved[0] < MIB < moved[-1]


def test_a_stale_view_of_a_weight_is_no_obstacle(tiers):
    make, model = tight(tiers), Net()
    halves = model.layers[1].weight.chunk(2)
    with torch.no_grad():
        model.layers[1].weight.mul_(2)
    train(model, optim.SGD(model.parameters()), make(), steps=1)
    assert halves and any(map(is_offloaded, model.parameters()))


def test_a_step_that_fits_moves_nothing(capsys):
    model, budget = Net(), lowtide.Budget(in_use() + 40 * MIB)
    train(model, optim.AdamW(model.parameters()), budget, rows=2048)
    assert budget.last.recomputed_ops > 0 == budget.last.host_bytes + budget.last.disk_bytes
    assert capsys.readouterr().err == ""


def test_weights_come_back_when_there_is_room_again(tiers):
    model = Net()
    with lowtide.Budget("min", **named(tiers)):
        model().backward()
    before = [it.detach().clone() for it in model.parameters()]
    assert any(map(is_offloaded, model.parameters()))
    roomy = lowtide.Budget(in_use() + 100 * MIB, **tiers)
    for _ in range(3):
        with roomy:
            model().backward()
    assert not any(map(is_offloaded, model.parameters()))
    assert all(map(torch.equal, before, model.parameters()))


def test_without_a_tier_the_error_names_one():
    limit, model = in_use() + 2 * MIB, Net()
    words = "disk=" if ON_CPU else "size for host="
    with pytest.raises(lowtide.BudgetError, match=words), lowtide.Budget(limit, host=0):
        model().backward()


@pytest.mark.filterwarnings("ignore:.*passed its limit")
def test_an_error_does_not_take_offloaded_weights_for_small(tiers):
    model, budget = Net(), lowtide.Budget("64KiB", **tiers)
    with pytest.raises(lowtide.BudgetError) as caught:
        for _ in range(2):
            with budget:
                model().backward()
    assert "offloaded besides" in str(caught.value) and "take only" not in str(caught.value)


def test_the_report_shows_the_tiers(tiers):
    budget = tight(tiers)
    model, budget = Net(), budget()
    train(model, optim.AdamW(model.parameters()), budget, steps=5)
    last, choice = budget.last, budget.tradeoff()[0]
    assert (choice.host_bytes, choice.disk_bytes) == (last.host_bytes, last.disk_bytes)
    assert last.as_dict()["wait_seconds"] == last.wait_seconds > 0
    words = "on disk" if ON_CPU else "in host memory"
    assert words in str(last) and words in str(budget.tradeoff())
    assert ("a day" in str(last)) == ON_CPU
    del model
    gc.collect()
    with budget:
        pass
    assert budget.last.host_bytes + budget.last.disk_bytes == 0


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"host": 32}, ValueError, "host: 32 has no unit"),
        ({"host": "auto"}, ValueError, "host: .* is not a size"),
        ({"host": -1}, ValueError, "host: -1 is out of range"),
        ({"host": True}, TypeError, "host must be a number"),
        ({"disk": 5}, TypeError, "disk must be the path"),
        ({"disk": "no/such/folder"}, ValueError, "disk: cannot keep tensors in .*folder"),
    ],
)
def test_bad_options_are_refused(options, error, words):
    with pytest.raises(error, match=words):
        lowtide.Budget(**options)
