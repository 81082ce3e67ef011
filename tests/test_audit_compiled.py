"""An audit compares each compiled region with its eager run, and names the op that differs."""

import contextlib
import copy

import lowtide
import pytest
import torch
import torch.nn.functional as F
from audit_faults import line_of, relative
from harness import state_of
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.cpu
aten = torch.ops.aten


class Block(nn.Module):
    def __init__(self, dropout=0):
        super().__init__()
        self.layer, self.norm, self.dropout = nn.Linear(8, 8), nn.BatchNorm1d(8), dropout
        self.gate = nn.Tanh()

    def forward(self, x):
        x = F.dropout(self.norm(self.layer(x)), self.dropout)
        x = self.gate(x)  # gate
        return x.sin().mean()


def miscompiling(old, new):
    def compiler(module, inputs):
        for node in module.graph.nodes:
            node.target = new if node.target is old else node.target
        module.recompile()
        return make_boxed_func(module.forward)

    return aot_autograd(fw_compiler=compiler)


def test_a_wrong_backward_that_was_compiled_before_the_audit_is_named():
    backend = miscompiling(aten.tanh_backward.default, aten.sigmoid_backward.default)
    block, x = torch.compile(Block(), backend=backend), torch.randn(4, 8)
    block(x).backward()
    with lowtide.audit() as audit:
        block(x).backward()
    (finding,) = audit.findings
    assert (finding.kind, finding.op, finding.phase) == (
        "compiled",
        "aten.tanh.default",
        "backward",
    )
    assert (finding.location, finding.module) == (line_of(Block, "gate"), "gate (Tanh)")


def test_a_backend_that_edits_the_graph_itself_is_found_without_gradients():
    def backend(module, inputs):
        for node in module.graph.nodes:
            node.target = "cos" if node.target == "sin" else node.target
        module.recompile()
        return module.forward

    def function(x):
        with torch.autocast("cpu"):
            y = x.max(1).values.sin()  # sine
            return (x.T @ y).exp() * len(x)

    with lowtide.audit() as audit:
        torch.compile(function, backend=backend, dynamic=True)(torch.randn(4, 8))
    found = [(it.op, it.phase, it.location) for it in audit.findings]
    assert found == [("aten.sin.default", "forward", line_of(function, "sine"))]
    assert not torch.is_autocast_enabled("cpu")


def test_a_healthy_region_is_checked_and_the_step_is_unchanged():
    def train(model, block):
        torch.manual_seed(0)
        with block:
            torch.compile(model, backend="aot_eager", fullgraph=True)(torch.randn(4, 8)).backward()
        return state_of(model), torch.get_rng_state()

    model, audit = Block(dropout=0.5), lowtide.audit(only="torch.compile")
    plain = train(copy.deepcopy(model), contextlib.nullcontext())
    torch.testing.assert_close(train(model, audit), plain, rtol=0, atol=0)
    assert (audit.findings, audit.checked, audit.unchecked) == ([], 1, {})


def test_other_random_numbers_are_no_finding():
    def backend(module, inputs):
        return lambda *args: (torch.rand(1), module(*args))[1]

    x = torch.ones(64)
    with lowtide.audit(only="torch.compile") as audit:
        torch.compile(lambda x: F.dropout(x), backend=backend)(x)
    assert (audit.findings, audit.checked, audit.unchecked) == ([], 0, {"torch.compile": 1})


def test_a_region_with_a_custom_op_is_not_run_again():
    calls = []

    @torch.library.custom_op("audit_test::counted", mutates_args=())
    def counted(x: torch.Tensor) -> torch.Tensor:
        calls.append(1)
        return x * 2

    counted.register_fake(torch.empty_like)
    with lowtide.audit() as audit:
        torch.compile(lambda x: counted(x).sin(), backend="eager")(torch.ones(4))
    assert (calls, audit.unchecked["torch.compile"]) == ([1], 1)


@torch.library.custom_op("audit_test::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return x * 2


doubled.register_fake(torch.empty_like)


def with_settings(x):
    with torch.autocast("cpu", torch.float16), sdpa_kernel(SDPBackend.MATH):
        return doubled(x)


def settings():
    torch.autocast_increment_nesting()
    return (
        torch.autocast_decrement_nesting(),
        torch.get_autocast_dtype("cpu"),
        torch.backends.cuda.flash_sdp_enabled(),
        torch._C._autograd._saved_tensors_hooks_is_enabled(),
    )


HALTING = {
    "blocks": with_settings,
    "blocks in a checkpoint": lambda x: checkpoint(with_settings, x, use_reentrant=False),
    "a transform": torch.func.grad(lambda x: x.sin().sum()),
}


@pytest.mark.parametrize("name", HALTING)
def test_an_eager_run_that_stops_halfway_leaves_no_setting_behind(name):
    before = settings()
    with lowtide.audit(only="torch.compile") as audit:
        torch.compile(HALTING[name], backend="eager", fullgraph=True)(torch.ones(4))
    assert (settings(), audit.unchecked) == (before, {"torch.compile": 1})


def test_a_region_that_writes_to_shared_integers_or_returns_only_integers_is_unchecked():
    def function(a, b):
        return (a.mul_(2) + b).float()

    ids = torch.arange(8)
    with lowtide.audit(only="torch.compile") as audit:
        torch.compile(function, backend="eager")(ids[:6], ids[2:])
        torch.compile(lambda x: x.argmax(), backend="eager")(torch.ones(4))
    assert (audit.findings, audit.checked, audit.unchecked) == ([], 0, {"torch.compile": 2})


@pytest.mark.slow
def test_inductors_pooling_past_the_edge_is_named():
    def pooled(x):
        return F.avg_pool2d(x.sin(), 3, 2, ceil_mode=True).square()  # pool

    x = torch.randn(2, 3, 8, 8, requires_grad=True)
    with lowtide.audit() as audit:
        (found,) = torch.autograd.grad(torch.compile(pooled)(x).sum(), x)
    # Only some releases of PyTorch have this fault.
    is_wrong = relative(found, torch.autograd.grad(pooled(x).sum(), x)[0]) > 0.01
    expected = [("aten.avg_pool2d.default", line_of(pooled, "pool"))]
    assert [(it.op, it.location) for it in audit.findings] == expected * is_wrong


def test_a_region_of_pytorchs_own_modules_is_placed_at_its_call():
    def backend(module, inputs):
        return lambda *args: [it * 2 for it in module(*args)]

    def step():
        torch.compile(nn.Tanh(), backend=backend)(torch.ones(4))  # call

    with lowtide.audit(only="torch.compile") as audit:
        step()
    found = [(it.op, it.location) for it in audit.findings]
    assert found == [("aten.tanh.default", line_of(step, "call"))]
