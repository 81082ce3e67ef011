"""Offloading with faulty transfers, missing waits and too little host memory."""

import contextlib
import gc

import lowtide
import mockcuda
import pytest
import torch
from lowtide._torch import devices, storages, transfers
from offloading import Net, in_use, is_offloaded, tight, train
from torch import optim

pytestmark = pytest.mark.usefixtures("small_workspaces")


@pytest.fixture
def trained():
    """A model whose weights are streamed and whose gradients are sent away, with its budget."""
    budget = tight({})
    model, budget = Net(), budget()
    train(model, optim.SGD(model.parameters()), budget, steps=2)
    return model, budget


def test_the_notice_comes_once(capsys, trained):
    assert capsys.readouterr().err.count("now live in host memory") == 1


@pytest.mark.parametrize("wait", ["wait_stream", "wait_event"])
def test_each_wait_is_needed(wait, trained, monkeypatch):
    """The mock finds a race whichever of two accesses would come first, so no race in the other
    tests means that copies may run as early and as late as their waits allow."""
    model, budget = trained
    real = torch.cuda.Stream.wait_event
    with monkeypatch.context() as patch:
        patch.setattr(
            torch.cuda.Stream, "wait_stream", lambda it, other: real(it, other.record_event())
        )
        patch.setattr(torch.cuda.Stream, wait, lambda *_: None)
        with budget:
            model().backward()
    assert mockcuda.take_races()


@pytest.mark.parametrize("is_outward", [False, True])
def test_a_faulty_transfer_raises_before_the_update(is_outward, trained, monkeypatch):
    (model, budget), real, left = trained, transfers.copy, [5]

    def copy(target, source):
        real(target, source)
        if is_offloaded(storages.as_bytes(target)) == is_outward:
            left[0] -= 1
            if left[0] == 0:
                storages.as_bytes(target)[9] ^= 1

    monkeypatch.setattr(transfers, "copy", copy)
    with pytest.raises(lowtide.ReplayError, match="arrived with other bytes"), budget:
        model().backward()


def test_a_weight_that_arrives_damaged_keeps_its_place():
    def flip(compute, target, *args):
        compute(target, *args)
        if target.numel() == 256 * 256 * 4:
            target[0] ^= 1
        return target

    model = Net()
    before = [it.detach().clone() for it in model.parameters()]
    with mockcuda.planted(torch.ops.aten.copy_.default, flip), pytest.raises(lowtide.ReplayError):
        lowtide.Budget("min", host="1GiB")
    assert all(map(torch.equal, before, model.parameters()))


def test_an_unseen_write_during_the_step_raises_and_is_not_lost(trained):
    model, budget = trained
    weight = next(it.weight for it in model.layers[2:] if is_offloaded(it.weight))
    with pytest.raises(lowtide.ReplayError, match="behind PyTorch's back"), budget:
        loss = model()
        with torch._C._DisableTorchDispatch():
            torch.cuda.synchronize()
            weight.data.zero_()
        loss.backward()
    assert not weight.any()


@pytest.mark.parametrize(
    ("host", "setting", "words"),
    [
        ("2MiB", {}, "within host=2.0 MiB"),
        (None, {"LOCAL_WORLD_SIZE": "100000000"}, "among 100000000 ranks"),
        ("1GiB", {"MOCK_CUDA_REFUSE_PINS": "1"}, "refused to pin"),
    ],
)
def test_too_little_host_memory_is_an_error_with_the_weights_intact(
    host, setting, words, monkeypatch
):
    limit, model = in_use() + 5 * 2**20, Net()
    before = [it.detach().cpu() for it in model.parameters()]
    for name, value in setting.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(lowtide.BudgetError, match=words):
        train(model, optim.AdamW(model.parameters()), lowtide.Budget(limit, host=host))
    assert all(
        torch.equal(it.cpu(), own) for it, own in zip(model.parameters(), before, strict=True)
    )


def test_gradients_have_arrived_when_a_late_callback_writes_to_them(trained):
    """As DDP does, from the hook of the last gradient."""
    model, budget = trained

    def halve():
        for weight in model.parameters():
            weight.grad.data.mul_(0.5)

    engine = torch.autograd.Variable._execution_engine
    model.layers[1].weight.register_hook(lambda _: engine.queue_callback(halve))
    with budget:
        model().backward()
    assert any(is_offloaded(it.grad) for it in model.parameters())


def test_weights_stay_while_a_graph_has_their_addresses():
    limit, model = in_use() + 5 * 2**20, Net()
    graph = torch.cuda.CUDAGraph()
    with pytest.raises(lowtide.BudgetError, match="CUDA graph"), lowtide.Budget(limit):
        model().backward()
    assert graph and not any(map(is_offloaded, model.parameters()))


def test_two_streams_share_offloaded_weights():
    side, make = torch.cuda.Stream(), tight({})

    def run(has_budget):
        torch.manual_seed(0)
        model = Net(is_tied=False).requires_grad_(False)
        weights = [it.bias.requires_grad_() for it in model.layers]
        block = make() if has_budget else contextlib.nullcontext()
        for _ in range(3):
            with block:
                side.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(side):
                    other = model(8)
                torch.cuda.current_stream().wait_stream(side)
                (model(8) + other).backward()
            torch.cuda.synchronize()
        return [it.grad.cpu() for it in weights]

    assert all(map(torch.equal, run(False), run(True)))


def chain(budget, layer=lambda y, weight: (y @ weight).sin(), backwards=1, steps=4):
    """Gradients of 48 layers, whose products a plan moves if its budget has a size for `host`."""
    torch.manual_seed(0)
    x, weight = torch.randn(128, 512, requires_grad=True), torch.randn(512, 512) / 16
    for _ in range(steps):
        with budget or contextlib.nullcontext():
            y = x
            for _ in range(48):
                y = layer(y, weight) + y / 2
            for left in reversed(range(backwards)):
                y.sum().backward(retain_graph=left > 0)
    return x.grad.cpu()


@pytest.fixture
def moving(monkeypatch):
    gc.collect()
    monkeypatch.setattr(devices.require("cuda"), "link_speed", 25.0)
    return lambda host: lowtide.Budget(extra="10MiB", host=host)


def test_a_replay_on_another_stream_waits_for_its_copy(moving):
    side, budget = torch.cuda.Stream(), moving("6MiB")

    def layer(y, weight):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            product = (y * 1) @ weight
            first, second = product.sin(), product * 2
        torch.cuda.current_stream().wait_stream(side)
        return first + second.cos()

    assert torch.equal(chain(None, layer, steps=3), chain(budget, layer, steps=3))
    assert budget.last.host_bytes > 0 and mockcuda.take_races() == []


def test_moved_tensors_stay_away_while_their_graph_is_retained(moving):
    expected, budget = chain(None, backwards=2), moving("1GiB")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert torch.equal(chain(budget, backwards=2), expected)
    assert torch.cuda.max_memory_allocated() - before < 10 * 2**20 < budget.last.host_bytes


def test_a_plan_whose_moves_fail_gives_way_to_one_without(moving, monkeypatch):
    monkeypatch.setenv("MOCK_CUDA_REFUSE_PINS", "1")
    chain(budget := moving("1GiB"))
    # A forward has 192 ops.
    assert budget.last.recomputed_ops < 192 and budget.last.host_bytes == 0


def test_a_retained_tensor_that_is_read_in_place_is_checked(monkeypatch):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, gradient):
            return 2 * gradient * ctx.saved_tensors[0]

    def start(self, target, source, sound=transfers.Transfer.__init__):
        sound(self, target, source)
        torch.cuda.synchronize()
        with torch._C._DisableTorchDispatch():
            storages.as_bytes(target).fill_(1)
        torch.cuda.synchronize()

    monkeypatch.setattr(transfers.Transfer, "__init__", start)
    x = torch.randn(128, 512, requires_grad=True)
    with (
        pytest.raises(lowtide.ReplayError, match="other bytes"),
        lowtide.Budget("min", host="1GiB"),
    ):
        torch.autograd.grad(Square.apply(x * 2).sum(), x, retain_graph=True)
