"""Running out of memory in each part of a step. `mockgpu/shortages.py` tries the remedies."""

import contextlib
import gc
import re

import lowtide
import pytest
import torch
import torch.nn.functional as F
from harness import outcome
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef


def run_out(tensor):
    """Asks for 256 TiB."""
    return tensor.flatten()[:1].expand(2**46).clone()


LINE = run_out.__code__.co_firstlineno + 2


class Greedy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return run_out(x)


@pytest.mark.parametrize("is_attached", [False, True])
@pytest.mark.parametrize("where", ["forward", "loss", "function", "backward", "optimizer", "limit"])
def test_a_handled_error_holds_nothing_and_the_next_step_works(where, is_attached):
    made, failing = [], None

    class Model(nn.Linear):
        def forward(self, x):
            h = super().forward(x).tanh()
            made.append(StorageWeakRef(h.untyped_storage()))
            if failing == "forward":
                run_out(h)
            if failing == "backward":
                h.register_hook(run_out)
            return h.repeat(1, 64) if failing == "limit" else h

    class Optimizer(torch.optim.SGD):
        def step(self):
            temporary = model.weight.grad.clone()
            made.append(StorageWeakRef(temporary.untyped_storage()))
            if failing == "optimizer":
                run_out(temporary)

    def step(block):
        model.zero_grad()
        with block:
            h = model(x)
            {"loss": run_out, "function": Greedy.apply}.get(failing, torch.sin)(h).sum().backward()
            optimizer.step()
        return [it.grad for it in model.parameters()]

    model, x, budget = Model(64, 64), torch.randn(8192, 64), lowtide.Budget(extra="96MiB")
    optimizer, plainly = Optimizer(model.parameters()), contextlib.nullcontext()
    expected = outcome(step, plainly)
    block, failing = plainly if is_attached else budget, where
    with budget.attach(model) if is_attached else plainly:
        gc.disable()
        try:
            step(block)
        except RuntimeError as error:
            kind, (message,) = type(error), error.args
        finally:
            is_freed = all(it.expired() for it in made)
            gc.enable()
        assert is_freed
        # A BudgetError promises that the weights are untouched.
        assert (kind is lowtide.BudgetError) == (where != "optimizer")
        when = {"backward": "backward", "optimizer": "the optimizer step"}.get(where, "forward")
        if where != "limit":
            assert message.startswith(f"the device ran out of memory in {when}")
            size = "256.00 TiB (can't allocate memory)" if x.is_cpu else "256.00 TiB"
            place = f"under the budget of extra=96.0 MiB\n  at {__file__}:{LINE}"
            assert f"refused {size}, {place}" in message
        failing = None
        assert outcome(step, block) == expected


@pytest.mark.cpu
def test_a_segmentations_logits_are_named_without_a_remedy_for_rows():
    head, labels = nn.Conv2d(2, 32, 1), torch.zeros(4, 128, 128, dtype=torch.long)
    with pytest.raises(lowtide.BudgetError) as caught, lowtide.Budget(extra="12MiB"):
        F.cross_entropy(head(torch.randn(4, 2, 128, 128)), labels).backward()
    assert re.search(r"24\.\d MiB  logits", str(caught.value))
    assert "chunked" not in str(caught.value)


def odd_objects():
    no_weight, sparse = nn.Linear(2, 2), nn.Linear(2, 2)
    no_weight.weight = None
    sparse.weight = nn.Parameter(torch.eye(2).to_sparse(), requires_grad=False)
    no_state, no_groups, names = (torch.optim.SGD([no_weight.bias]) for _ in range(3))
    no_state.state, no_groups.param_groups, names.param_groups = None, None, [{"params": ["a"]}]
    return no_weight, sparse, no_state, no_groups, names


def uncountable_object():
    module = nn.Identity()
    vars(module)["_buffers"] = None
    return module


@pytest.mark.cpu
@pytest.mark.parametrize("make", [odd_objects, uncountable_object])
def test_unrelated_objects_spoil_neither_an_error_nor_a_report(make):
    others, model, x = make(), nn.Linear(1024, 1024), torch.randn(512, 1024)
    try:
        with lowtide.Budget("min") as budget:
            model(x).sin().sum().backward()
        report = str(budget.last)
        with pytest.raises(lowtide.BudgetError, match="does not fit"), lowtide.Budget(extra="1MiB"):
            model(x).sin().sum().backward()
    finally:
        del others
    assert ("MiB  weights" in report) == (make is odd_objects)


@pytest.mark.cpu
@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_the_profiler_and_the_compiler_still_follow_record_function():
    def labelled(x):
        with torch.profiler.record_function("label"):
            return model(x).sin()

    model, x = nn.Linear(4, 4), torch.ones(2, 4)
    optimizer, expected = torch.optim.SGD(model.parameters()), labelled(x)
    with lowtide.Budget().attach(model):
        found = torch.compile(labelled, backend="eager", fullgraph=True)(x)
        found.sum().backward()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            labelled(x).sum().backward()
            optimizer.step()
    assert torch.equal(found, expected)
    assert {"label", "Optimizer.step#SGD.step"} <= {it.name for it in profile.events()}


@pytest.mark.cpu
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torchscript_still_compiles_record_function():
    def labelled(x):
        with torch.autograd.profiler.record_function("label"):
            return x + 1

    with lowtide.Budget().attach(nn.Identity()):
        assert torch.jit.script(labelled)(torch.ones(1)) == 2
