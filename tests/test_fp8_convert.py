"""`lowtide.fp8.convert` on whole models: which layers, state dicts, and frozen weights."""

import copy
import io
import operator
import pickle

import lowtide
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.optim import swa_utils


class Tagged(nn.Linear):
    tag = "mine"


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def mlp():
    return nn.Sequential(nn.Linear(64, 96), nn.GELU(), Tagged(96, 64), nn.Linear(64, 8))


def error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


def stored(recipe="rowwise"):
    plain = mlp().requires_grad_(False)
    model = copy.deepcopy(plain)
    assert lowtide.fp8.convert(model, recipe=recipe, store_frozen=True).stored == ["0", "2"]
    return plain, model


def test_the_summary_gives_a_reason_for_each_layer_left_alone():
    patched = nn.Linear(64, 64)
    patched.forward = lambda x: x
    layers = {
        "plain": nn.Linear(64, 64),
        "narrow": nn.Linear(64, 63),
        "custom": Doubling(64, 64),
        "patched": patched,
        "attention": nn.MultiheadAttention(64, 2),
        "lazy": nn.LazyLinear(64),
        "normed": parametrizations.weight_norm(nn.Linear(64, 64)),
        "complex": nn.Linear(64, 64, dtype=torch.complex64),
    }
    summary = lowtide.fp8.convert(nn.ModuleDict(layers))
    assert summary.converted == ["plain"]
    assert summary.skipped == {
        "narrow": "fewer than 64 features",
        "custom": "Doubling has its own forward",
        "patched": "this layer has its own forward",
        "attention.out_proj": "MultiheadAttention reads its weight directly",
        "lazy": "not initialised yet",
        "normed": "parametrized; convert it first",
        "complex": "its weight is complex64",
    }
    assert "converted 1 of 8" in str(summary)


def test_only_replaces_the_default_and_the_rest_can_follow_in_another_recipe():
    model = mlp()
    assert lowtide.fp8.convert(model, only=lambda name, it: it.out_features == 8).converted == ["3"]
    summary = lowtide.fp8.convert(model, recipe="rowwise")
    assert (summary.converted, summary.skipped) == (["0", "2"], {"3": "already FP8 (tensorwise)"})


def test_a_refused_request_changes_nothing():
    model = mlp()
    lowtide.fp8.convert(model[2])
    before = repr(model)
    for options, kind, words in [
        ({}, ValueError, r"2 is already FP8 \(tensorwise\)"),
        ({"recipe": "blockwise"}, ValueError, '"blockwise" is not an FP8 recipe\nhelp: use'),
        ({"recipe": None}, TypeError, "recipe must be text"),
        ({"only": ["0"]}, TypeError, "only must be a function"),
        ({"only": lambda name, layer: 1 / (name == "0")}, ZeroDivisionError, "zero"),
    ]:
        with pytest.raises(kind, match=words):
            lowtide.fp8.convert(model, **options)
        assert repr(model) == before
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, not list"):
        lowtide.fp8.convert([model])


def test_parameters_hooks_and_classes_survive_and_state_dicts_load_both_ways():
    model, other, calls = mlp(), mlp(), []
    parameters = list(model.parameters())
    model[0].register_forward_hook(lambda *_: calls.append(1))
    lowtide.fp8.convert(model)
    assert all(now is then for now, then in zip(model.parameters(), parameters, strict=True))
    assert isinstance(model[2], Tagged)
    x = torch.randn(5, 64)
    other.load_state_dict(model.state_dict())
    assert 0 < error(model(x), other(x)) < 0.1
    model.load_state_dict((other := mlp()).state_dict())
    assert 0 < error(model(x), other(x)) < 0.1
    assert len(calls) == 2


@pytest.mark.parametrize("frozen", [False, True])
def test_tied_weights_stay_tied(frozen):
    model = nn.Sequential(nn.Embedding(80, 64), nn.Linear(64, 80, bias=False))
    model[1].weight = model[0].weight.requires_grad_(not frozen)
    summary = lowtide.fp8.convert(model, store_frozen=True)
    assert (summary.converted, summary.stored) == (["1"], [])
    assert model[1].weight is model[0].weight


@pytest.mark.parametrize("store_frozen", [False, True])
def test_a_converted_model_can_be_copied_and_pickled(store_frozen):
    model, x = mlp().requires_grad_(False), torch.randn(5, 64)
    lowtide.fp8.convert(model, store_frozen=store_frozen)
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert torch.equal(twin(x), model(x))
        assert twin[2].tag == "mine"


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_stored_weights_take_a_quarter_and_give_the_same_gradients(recipe):
    plain, model = stored(recipe)
    sizes = [
        sum(it.nbytes for it in [*each.parameters(), *each.buffers()]) for each in (plain, model)
    ]
    assert sizes[1] < 0.31 * sizes[0]
    lowtide.fp8.convert(plain, recipe=recipe)
    x = torch.randn(5, 64, requires_grad=True)
    assert torch.equal(*(torch.autograd.grad(it(x).square().sum(), x)[0] for it in (plain, model)))


def test_state_dicts_of_stored_weights_load_both_ways():
    plain, model = stored()
    state, x = model.state_dict(), torch.randn(5, 64)
    assert list(state) == list(plain.state_dict())
    assert 0 < error(state["0.weight"], plain[0].weight.cpu()) < 0.04
    before = model(x)
    model.load_state_dict(state)
    torch.testing.assert_close(model(x), before)
    plain.load_state_dict(state)
    assert error(model(x), plain(x)) < 0.06

    other = mlp()
    assert model.load_state_dict({}, strict=False).missing_keys == list(state)
    model.to("meta").load_state_dict(other.state_dict(), assign=True)
    assert error(model(x), other(x)) < 0.1
    with pytest.raises(RuntimeError, match=r"size mismatch for 0\.weight"):
        model.load_state_dict(state | {"0.weight": torch.ones(3, 3)})


def test_a_stored_weight_can_be_read_but_not_written():
    plain, model = stored()
    layer = model.bfloat16()[0]
    assert (layer.weight.dtype, layer.weight.shape) == (torch.bfloat16, (96, 64))
    assert error(layer.weight.t().float(), plain[0].weight.t()) < 0.04
    assert "Stored as FP8: tensor([[" in repr(layer.weight)
    for write in (
        lambda: layer.weight.data.add_(1),
        lambda: layer.weight[0].zero_(),
        lambda: setattr(layer.weight, "data", plain[0].weight),
        lambda: setattr(layer, "weight", plain[0].weight),
        lambda: setattr(layer, "weight", plain[0].weight.data),
        lambda: torch.ones(96, 64, out=layer.weight),
        lambda: layer.weight.requires_grad_(),
    ):
        with pytest.raises(RuntimeError, match="stored as FP8"):
            write()


def by_parameters(write):
    def update(average, model):
        for ours, theirs in zip(average.module.parameters(), model.parameters(), strict=True):
            write(ours, 0.999 * ours + 0.001 * theirs)

    return update


def by_state_dict(write):
    def update(average, model):
        theirs = model.state_dict()
        for key, ours in average.module.state_dict().items():
            write(ours, theirs[key])

    return update


def in_place(write):
    def update(average, model):
        write(list(average.module.parameters()), list(model.parameters()))

    return torch.no_grad()(update)


AVERAGES = {
    "_foreach_lerp_": in_place(lambda ours, theirs: torch._foreach_lerp_(ours, theirs, 0.001)),
    "sub_": in_place(
        lambda *both: [a.data.sub_(0.1 * (a - b)) for a, b in zip(*both, strict=True)]
    ),
    "PyTorch's": swa_utils.AveragedModel.update_parameters,
    "data.copy_": by_parameters(lambda ours, new: ours.data.copy_(new)),
    "assigning data": by_parameters(lambda ours, new: setattr(ours, "data", new)),
    "a slice": by_parameters(lambda ours, new: ours.__setitem__(slice(None), new)),
    "a view": by_parameters(lambda ours, new: ours.data.view(-1).copy_(new.view(-1))),
    "_foreach_copy_": by_parameters(lambda ours, new: torch._foreach_copy_([ours], [new])),
    "lerp_": by_state_dict(lambda ours, theirs: ours.lerp_(theirs, 0.001)),
    "in two writes": by_state_dict(lambda ours, theirs: ours.mul_(0.999).add_(0.001 * theirs)),
}


@pytest.mark.parametrize("update", AVERAGES.values(), ids=AVERAGES)
def test_an_average_of_equal_stored_weights_is_that_weight_and_of_others_an_error(update):
    (_, model), x = stored(), torch.randn(5, 64)
    model = pickle.loads(pickle.dumps(model)).to(x.device)
    average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.999))
    for _ in range(5):
        update(average, model)
    assert error(average.module[0].weight.clone(), model[0].weight.clone()) < 1e-5
    with pytest.raises(RuntimeError, match="stored as FP8"):
        update(average, stored()[1])


def test_writes_through_a_state_dict_reach_the_layer_and_it_saves_as_plain_tensors():
    (_, model), (_, other), x = stored(), stored(), torch.randn(5, 64)
    for key, value in model.state_dict().items():
        value.data.copy_(other.state_dict()[key])
    torch.testing.assert_close(model(x), other(x))
    model.state_dict()["0.weight"][3].zero_()
    assert model[0].weight.abs().sum(1).eq(0).nonzero().tolist() == [[3]]
    torch.save(model.state_dict(), file := io.BytesIO())
    for state in torch.load(io.BytesIO(file.getvalue())), copy.deepcopy(model.state_dict()):
        assert {type(it) for it in state.values()} == {torch.Tensor}
        torch.testing.assert_close(state, model.state_dict())


def test_arithmetic_that_would_change_the_codes_is_refused_before_it_does():
    _, model = stored()
    before, codes = model[0].weight.clone(), model[0].weight_codes
    for write in (operator.iadd, operator.imul, operator.itruediv, torch.Tensor.sub_):
        with pytest.raises(RuntimeError, match="in an EMA, skip"):
            write(codes, 2)
    entry = model.state_dict()["0.weight"]
    for write in (
        lambda: codes.data.clamp_(0, 1),
        lambda: setattr(codes, "data", (codes * 0.999).to(codes.dtype)),
        lambda: entry.add_(1e-4),
    ):
        with pytest.raises(RuntimeError, match="in an EMA, skip"):
            write()
    assert torch.equal(model[0].weight, before) and torch.equal(entry, before.cpu())
    assert torch.equal(copy.deepcopy(model[0].weight), before)


def test_an_offloader_may_swap_the_codes_for_a_placeholder():
    _, model = stored()
    before, codes = model[0].weight.clone(), model[0].weight_codes
    saved = torch.tensor(codes.tolist(), dtype=codes.dtype)
    codes.data = torch.zeros_like(codes.data)
    codes.data = saved
    assert torch.equal(model[0].weight, before)


def test_an_old_state_dict_does_not_undo_a_later_write():
    _, model = stored()
    old, new = (model.state_dict()["0.weight"] for _ in range(2))
    new[0].zero_(), new[1].zero_()
    with pytest.raises(RuntimeError, match=r"call state_dict\(\) again"):
        old[2].zero_()
    assert model[0].weight.abs().sum(1).eq(0).nonzero().tolist() == [[0], [1]]
    old.copy_(torch.ones_like(old))
    torch.testing.assert_close(model[0].weight.cpu(), torch.ones_like(old))


def test_lora_trains_on_stored_weights_and_a_merge_is_refused():
    peft = pytest.importorskip("peft")
    _, model = stored()
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["0", "2"]))
    optimizer = torch.optim.Adam([it for it in model.parameters() if it.requires_grad], 0.02)
    x, target, losses = torch.randn(8, 64), torch.randn(8, 8), []
    for _ in range(30):
        losses.append((model(x) - target).square().mean())
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < 0.2 * losses[0]
    with pytest.raises(RuntimeError, match="help: to merge an adapter"):
        model.merge_and_unload()
