"""When a private PyTorch name is missing, a feature keeps its tensors and warns once."""

import functools

import lowtide
import pytest
import torch
from harness import Tower, outcome, peak_of, state_of
from lowtide._compat import fallback
from lowtide._engine import session
from lowtide._torch import bindings
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.utils import checkpoint as torch_checkpoint


@pytest.fixture
def without(monkeypatch):
    def remove(owner, name):
        monkeypatch.delattr(owner, name)
        monkeypatch.setattr(fallback, "_warned", set())
        for module, check in ((session, "_is_supported"), (bindings, "bind"), (fallback, "works")):
            monkeypatch.setattr(module, check, functools.cache(getattr(module, check).__wrapped__))

    yield remove
    monkeypatch.undo()


def train(way):
    tower, x, budget = Tower(4), torch.randn(512, 64), lowtide.Budget(extra="min")

    def marked():
        with budget:
            tower.train_on(x)

    def attached():
        with budget.attach(tower):
            tower.train_on(x)

    def in_blocks(call):
        functools.reduce(
            lambda h, block: call(block, h), tower.blocks, x
        ).square().mean().backward()

    step = {
        "plain": lambda: tower.train_on(x),
        "marked": marked,
        "attached": attached,
        "checkpoint": lambda: in_blocks(lowtide.checkpoint),
        "torch.utils.checkpoint": lambda: in_blocks(
            functools.partial(torch_checkpoint.checkpoint, use_reentrant=False)
        ),
        "chunked": lambda: lowtide.chunked(lambda x: tower(x).expand(512), 512)(x)[0].backward(),
    }[way]
    step()
    return peak_of(step), state_of(tower)


@pytest.mark.parametrize(
    ("owner", "name", "way"),
    [
        (torch._C, "_is_fwd_grad_enabled", "marked"),
        (torch._C, "_get_dispatch_stack_at", "attached"),
        (torch._C, "_current_autograd_node", "chunked"),
        (torch._C, "_SchemaInfo", "marked"),
        (torch._C, "_get_dispatch_mode", "attached"),
        (torch._C._dynamo.eval_frame, "set_code_exec_strategy", "chunked"),
        (FSDPParamGroup, "post_forward", "marked"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_it_keeps_every_tensor_and_warns_once(without, owner, name, way):
    (plain_peak, *expected), generator = outcome(train, "plain")
    without(owner, name)
    with pytest.warns(RuntimeWarning, match=f"lowtide does not work with.*{name}") as caught:
        (peak, *found), found_generator = outcome(train, way)
    assert (found, found_generator) == (expected, generator)
    assert peak == pytest.approx(plain_peak, abs=2**18)  # A chunk is a copy.
    assert sum("lowtide" in str(it.message) for it in caught) == 1


@pytest.mark.filterwarnings("ignore:lowtide does not work")
@pytest.mark.parametrize("cause", ["unknown PyTorch", "switched off"])
def test_a_checkpoint_falls_back_to_pytorchs(without, monkeypatch, cause):
    expected = outcome(train, "torch.utils.checkpoint")
    if cause == "switched off":
        monkeypatch.setenv("LOWTIDE_DISABLE", "1")
    else:
        without(torch._C, "_SchemaInfo")
    assert outcome(train, "checkpoint") == expected


@pytest.mark.cpu
def test_a_tool_names_what_it_lacks(without):
    without(torch._C, "_IncludeDispatchKeyGuard")
    with pytest.raises(RuntimeError, match=r"has no torch._C._IncludeDispatchKeyGuard\nhelp: "):
        lowtide.estimate(torch.ones, capacity="1GiB")


def test_a_checkpoint_that_is_disabled_takes_what_it_otherwise_would(monkeypatch):
    monkeypatch.setenv("LOWTIDE_DISABLE", "1")
    x = torch.zeros(2)
    assert lowtide.checkpoint(lambda x, function: x + function, x, function=3).tolist() == [3, 3]
    assert torch.func.grad(lambda x: lowtide.checkpoint(torch.sin, x).sum())(x).tolist() == [1, 1]
