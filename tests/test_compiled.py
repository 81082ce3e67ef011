"""`torch.compile` stays on under lowtide, and a compiled block is one op that can be replayed."""

import contextlib
import gc
import shutil
import types
import weakref

import lowtide
import pytest
import torch
from harness import (
    Block,
    Plain,
    Tower,
    assert_identical,
    inside,
    needs_triton,
    outcome,
    peak_of,
    state_of,
)
from lowtide._compat import fallback
from lowtide._engine import compiled
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch._inductor.output_code import CompiledFxGraph

pytestmark = pytest.mark.skipif(not shutil.which("c++"), reason="Inductor needs a C++ compiler")
ROWS = 1024


def compiled_tower(depth=8):
    tower = Tower(depth)
    for block in tower.blocks:
        block.compile(fullgraph=True)
    return tower


@needs_triton
@pytest.mark.parametrize("attached", [False, True])
def test_compiled_blocks_with_dropout_are_identical_in_less_memory(attached):
    peaks, budget = [], lowtide.Budget(extra="min")

    def step(block):
        tower, x = compiled_tower(), torch.randn(ROWS, 64, requires_grad=True)
        with budget.attach(tower) if attached and block is budget else contextlib.nullcontext():
            step = inside(contextlib.nullcontext() if attached else block, tower.train_on, x)
            peaks.append(max([peak_of(step) for _ in range(3)][1:]))
        return state_of(tower)

    # Under the budget first, so that it is there while the compiler works.
    found = outcome(step, budget)
    Plain(step, contextlib.nullcontext()).assert_matches(found)
    assert peaks[0] < 0.4 * peaks[1]
    assert 0 < budget.last.recomputed_ops <= 4 * 8


@pytest.mark.cpu
def test_a_step_that_begins_inside_a_custom_function_is_recorded():
    tower, x = Tower(), torch.randn(ROWS, 64, requires_grad=True)
    for block in tower.blocks:
        block.compile(backend="aot_eager")
    tower.train_on(x)
    step = inside(lowtide.Budget(extra="min"), tower.train_on, x)
    assert peak_of(step) < 0.5 * peak_of(lambda: tower.train_on(x))


@needs_triton
def test_a_checkpoint_drops_a_compiled_block():
    tower, x = compiled_tower(), torch.randn(ROWS, 64, requires_grad=True)

    def train(call):
        h = x
        for block in tower.blocks:
            h = call(block, h)
        return torch.autograd.grad(h.sum(), x)

    assert outcome(train, lowtide.checkpoint) == outcome(train, Block.__call__)
    assert peak_of(lambda: train(lowtide.checkpoint)) < 0.4 * peak_of(lambda: train(Block.__call__))


@needs_triton
def test_a_compiled_batch_norm_updates_its_statistics_once():
    def step(block):
        net = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh())
        with block:
            torch.compile(net, fullgraph=True)(torch.randn(16, 8)).square().sum().backward()
        return state_of(net)

    assert_identical(step)


@needs_triton
def test_a_model_compiled_whole_gets_a_note_and_no_second_compile():
    block, x, budget = Block(64, 0.1), torch.randn(ROWS, 64), lowtide.Budget(extra="min")
    x.requires_grad_()
    with budget.attach(block):
        torch.compile(block, fullgraph=True)(x).sum().backward()
        assert "compile each block" in str(budget.last)
        counter = CompileCounter()
        counted = torch.compile(Tower(2), backend=counter, fullgraph=True)
        for context in (contextlib.nullcontext(), budget, budget):
            with context:
                counted(x).backward()
    assert counter.frame_count == 1


def test_checkpoint_defers_to_the_compiler():
    block, x = Block(64, 0.0), torch.randn(ROWS, 64, requires_grad=True)
    saved = []

    def count(call):
        function = torch.compile(lambda x: call(block, x), backend="aot_eager", fullgraph=True)
        saved.clear()
        with torch.autograd.graph.saved_tensors_hooks(
            lambda it: saved.append(it) or it, lambda it: it
        ):
            loss = function(x).sum()
        return sum(it.nbytes for it in saved), torch.autograd.grad(loss, x)[0]

    plain, expected = count(lambda block, x: block(x))
    little, found = count(lambda block, x: lowtide.checkpoint(block, x))
    assert little < plain / 4
    assert torch.equal(found, expected)


@torch.library.custom_op("lowtide_tests::counted", mutates_args=())
def counted(x: torch.Tensor) -> torch.Tensor:
    counted.calls += 1
    return x + counted.calls


counted.register_fake(torch.empty_like)
counted.register_autograd(lambda ctx, gradient: gradient)


@needs_triton
def test_a_region_with_an_unknown_op_is_kept_and_says_so(monkeypatch):
    monkeypatch.setenv("LOWTIDE_FORCE_REPLAY", "1")
    x, counted.calls = torch.randn(8, requires_grad=True), 0
    with lowtide.Budget(extra="min") as budget:
        torch.compile(lambda x: counted(x))(x).sin().sum().backward()
    assert counted.calls == 1
    assert "contains lowtide_tests::counted" in str(budget.last)


class StandIn(types.SimpleNamespace):
    """What lowtide reads of a compiled graph. CUDA graphs cannot be captured without a GPU."""

    def __init__(self, **fields):
        fields = {"fx_kwargs": {}, "cudagraph_info": None, "calls": 0, **fields}
        super().__init__(**fields, disabled_cudagraphs_reason=None, cache_key="key")
        self.inductor_post_grad_graph_str, self.source_code = "a = torch.ops.aten.sin(b)", ""
        self.device_types, self.mutated_input_idxs = ["cpu"], []

    def run(self, inputs):
        self.calls += 1
        return [inputs[0].detach().sin()]

    def step(self):
        x = torch.randn(8, requires_grad=True)
        with lowtide.Budget(extra="min") as budget:
            (compiled.as_one_op(StandIn.run)(self, [x * 2])[0] * x).sum().backward()
        return str(budget.last)


def test_a_cuda_graph_is_kept_and_says_so(monkeypatch):
    monkeypatch.setenv("LOWTIDE_FORCE_REPLAY", "1")
    ordinary, captured = StandIn(), StandIn(fx_kwargs={"cudagraphs": True}, cudagraph_info=object())
    assert "CUDA graph" not in ordinary.step()
    assert "CUDA graph" in captured.step()
    assert (ordinary.calls, captured.calls) == (2, 1)
    assert set(vars(captured)) - {"calls"} <= set(CompiledFxGraph.__annotations__)


def test_a_graph_lives_for_as_long_as_it_can_be_replayed_and_no_longer():
    graph, x = StandIn(), torch.randn(8, requires_grad=True)
    alive, run = weakref.ref(graph), compiled.as_one_op(StandIn.run)
    loss = lowtide.checkpoint(lambda x: (run(alive(), [x * 2])[0] * x).sum(), x)
    del graph
    assert alive().calls == 1
    loss.backward()
    assert torch.equal(x.grad, (x * 2).sin())
    assert alive() is None


@needs_triton
def test_a_reset_frees_the_graphs_that_ran_under_a_budget():
    x, function = torch.randn(8, 8, requires_grad=True), torch.compile(lambda x: x @ x @ x)
    function(x).sum().backward()
    before = set(compiled._regions)
    with lowtide.Budget(extra="min"):
        function(x).sum().backward()
    [address] = set(compiled._regions) - before
    del function
    torch._dynamo.reset()
    gc.collect()
    assert address not in compiled._regions


def test_a_changed_private_name_keeps_the_tensors_and_warns_once(monkeypatch):
    monkeypatch.setenv("LOWTIDE_FORCE_REPLAY", "1")
    graphs = [StandIn(), StandIn()]
    monkeypatch.setattr(fallback, "_warned", set())
    with pytest.warns(RuntimeWarning, match="torch.compile.*mutated_input_idxs") as caught:
        for graph in graphs:
            del graph.mutated_input_idxs
            graph.step()
    assert (len(caught), [graph.calls for graph in graphs]) == (1, [1, 1])
