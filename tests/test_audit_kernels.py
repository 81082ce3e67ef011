"""An audit names faulty kernels, finds what sets them off, and repairs them."""

import json
import runpy

import lowtide
import pytest
import torch
import torch.nn.functional as F
from audit_faults import Residual, gradients, line_of, planted, relative, scaled, uncleared
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

pytestmark = pytest.mark.cpu
EMBEDDING = "aten.embedding_dense_backward.default"


def test_an_uncleared_buffer_is_named_with_its_line_and_threshold(capsys):
    expected = gradients(8194)
    with uncleared(lambda last: last * 1000):
        gradients(128)
        with lowtide.audit() as audit:
            found = gradients(8194)
    (finding,) = audit.findings
    assert (finding.kind, finding.op, finding.phase) == ("stale-memory", EMBEDDING, "backward")
    assert (finding.location, finding.module) == (line_of(Residual, "embed"), "embed (Embedding)")
    assert finding.shapes == [(8194, 4, 8), (8194, 4)]
    assert finding.strides == [(32, 8, 1), (4, 1)]
    assert "[8192, 4] (32,768 elements), wrong at [8193, 4]" in finding.trigger
    assert finding.error > 100 and relative(found, expected) > 10
    assert str(finding) in capsys.readouterr().err
    (record,) = json.loads(audit.to_json())["findings"]
    assert (record["op"], record["error"]) == (EMBEDDING, pytest.approx(finding.error))


def test_a_kernel_that_is_lucky_with_its_memory_is_still_found():
    runs = []

    def zeros_at_first(last):
        runs.append(torch.empty_like(last) if runs else torch.zeros_like(last))
        return runs[-1]

    expected = gradients(8194)
    with uncleared(zeros_at_first), lowtide.audit() as audit:
        found = gradients(8194)
    assert [(it.kind, it.op) for it in audit.findings] == [("stale-memory", EMBEDDING)]
    assert "lucky" in audit.findings[0].message
    assert relative(found, expected) < 1e-6


def test_a_fault_in_a_mode_below_the_audit_is_found():
    class Doubling(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            return op(*args, **kwargs or {}) * 2 if str(op) == EMBEDDING else op(*args, **kwargs)

    with Doubling(), lowtide.audit() as audit:
        gradients(16)
    assert [(it.op, round(it.error, 3)) for it in audit.findings] == [(EMBEDDING, 1)]


def ignoring_strides(kernel, first, second):
    return kernel(first.as_strided(first.shape, (first.shape[1], 1)), second)


def dropping_the_tail(kernel, x, *args, **kwargs):
    return kernel(x[: len(x) // 16 * 16], *args, **kwargs)


def clobbering(kernel, gradient, output):
    result = kernel(gradient, output)
    gradient.zero_()
    return result


def in_half(kernel, *args):
    return kernel(*(it.half().float() for it in args))


def one_nan(kernel, x):
    result = kernel(x)
    result[-1, -1, -1] = torch.nan
    return result


FAULTS = {
    "one percent": ("addmm", scaled(1.01), "forward", "float32"),
    "a tenth of that": ("tanh_backward", scaled(1.001), "backward", "float32"),
    "ignored strides": ("mm", ignoring_strides, "backward", "`self` is contiguous"),
    "a dropped tail": ("sum.dim_IntList", dropping_the_tail, "backward", "float32"),
    "half precision": ("mm", in_half, "backward", "float32"),
    "one NaN": ("tanh", one_nan, "forward", "float32"),
    "a changed input": ("tanh_backward", clobbering, "backward", None),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named_once_and_repaired(name):
    op, faulty, phase, trigger = FAULTS[name]
    expected = gradients(37)
    with planted(op, faulty):
        plain = gradients(37)
        with lowtide.audit() as audit:
            unrepaired = gradients(37)
        with lowtide.audit(repair=True) as repairing:
            repaired = gradients(37)
    (finding,) = audit.findings
    assert (finding.kind, finding.phase) == ("kernel", phase)
    assert finding.op.startswith(f"aten.{op}")
    assert trigger is None or trigger in finding.trigger
    torch.testing.assert_close(unrepaired, plain, equal_nan=True)
    assert [(it.op, it.repaired) for it in repairing.findings] == [(finding.op, True)]
    assert relative(repaired, expected) < 1e-6


def test_an_index_that_wraps_is_shrunk_to_the_first_row_that_does():
    table = nn.Embedding(70_000, 2)

    def wrapping(kernel, gradient, indices, *args):
        return kernel(gradient, indices % 2**16, *args)

    with planted("embedding_dense_backward", wrapping), lowtide.audit() as audit:
        table(torch.tensor([5, 69_000, 7])).sum().backward()
    (finding,) = audit.findings
    assert (finding.kind, finding.op) == ("kernel", EMBEDDING)
    assert "65,536, wrong with 65,537" in finding.trigger


def skipping_strided(kernel, weight, *args, **kwargs):
    """Works on a contiguous copy, and never copies back."""
    kernel(weight.contiguous(), *args, **kwargs)
    return weight


@pytest.mark.parametrize("foreach", [False, True])
def test_a_bad_in_place_optimizer_op_is_named_and_repaired(foreach):
    def train():
        weight = nn.Parameter(torch.arange(48.0).view(6, 8).T)
        optimizer = torch.optim.Adam([weight], foreach=foreach)
        for _ in range(2):
            weight.sin().sum().backward()
            optimizer.step()  # update
        return weight.detach()

    expected = train()
    with planted("addcdiv_", skipping_strided), lowtide.audit(repair=True) as audit:
        found = train()
    (finding,) = audit.findings
    assert "addcdiv_" in finding.op and "`self" in finding.trigger
    assert (finding.phase, finding.location) == ("optimizer", line_of(train, "update"))
    assert finding.count == 2
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=1e-7)


def test_a_closure_inside_an_optimizer_is_forward():
    layer = nn.Linear(6, 6)
    optimizer = torch.optim.SGD(layer.parameters())
    with planted("tanh", scaled(2)), lowtide.audit() as audit:
        optimizer.step(lambda: layer(torch.ones(6)).tanh().sum().backward())
    assert [it.phase for it in audit.findings] == ["forward"]


def test_faults_are_listed_in_the_order_of_the_step():
    with planted("mm", scaled(2)), planted("tanh", scaled(2)), lowtide.audit() as audit:
        gradients(8)
    assert [it.op for it in audit.findings] == ["aten.tanh.default", "aten.mm.default"]
    assert audit.findings[0].location == line_of(Residual, "first")


@pytest.mark.parametrize("factor", [1e5, 1e12, 1e30, 1e-30, torch.nan])
def test_later_ops_are_not_blamed_for_the_garbage_that_they_are_fed(factor):
    layer = nn.TransformerEncoderLayer(16, 2, 32, 0, "gelu", batch_first=True, norm_first=True)
    optimizer = torch.optim.AdamW(layer.parameters())
    with planted("addmm", scaled(factor)), lowtide.audit() as audit:
        F.cross_entropy(layer(torch.randn(2, 5, 16)).mT, torch.randint(16, (2, 5))).backward()
        nn.utils.clip_grad_norm_(layer.parameters(), 1.0)
        optimizer.step()
    assert [it.op for it in audit.findings] == ["aten.addmm.default"]


def test_a_small_error_is_found_in_a_sum_over_many_indices():
    table = nn.Embedding(100, 2)
    with planted("embedding_dense_backward", scaled(1.002)), lowtide.audit() as audit:
        table(torch.randint(100, (2**18,))).sin().sum().backward()
    assert [it.op for it in audit.findings] == [EMBEDDING]


def test_a_fault_in_copying_cannot_corrupt_the_reference():
    def halving(kernel, x, **kwargs):
        return kernel(x, **kwargs).mul_(0.5)

    x = torch.randn(8)
    with planted("_to_copy", halving), lowtide.audit() as audit:
        x.exp().double()
    assert [it.op for it in audit.findings] == ["aten._to_copy.default"]


@pytest.mark.parametrize(
    "fault", [lambda: planted("mm", ignoring_strides), lambda: uncleared(torch.empty_like)]
)
def test_the_saved_script_fails_only_while_the_fault_lasts(fault, tmp_path):
    with fault():
        with lowtide.audit() as audit:
            gradients(8194)
        script = audit.findings[0].save(tmp_path / "report")
        with pytest.raises(AssertionError, match="disagrees with the float64 reference"):
            runpy.run_path(script, run_name="__main__")
    runpy.run_path(script, run_name="__main__")
    torch.use_deterministic_algorithms(False)
    assert "lowtide" not in script.read_text()
    assert audit.findings[0].save(script.parent) != script


def test_only_the_culprit_need_be_paid_for():
    expected = gradients(16)
    with planted("mm", scaled(2)):
        with lowtide.audit() as search:
            gradients(16)
        with lowtide.audit(repair=True, only=search.findings) as audit:
            found = gradients(16)
    assert audit.checked == 4 < search.checked
    assert relative(found, expected) < 1e-6


def test_repair_goes_on_between_audited_steps():
    expected, audit, costs = gradients(16), lowtide.audit(repair=True, every=3), []
    with planted("mm", scaled(2)):
        for _ in range(4):
            with audit:
                assert relative(gradients(16), expected) < 1e-6
            costs.append(audit.checked - sum(costs))
    assert costs[1:3] == [4, 4] and costs[0] == costs[3] > 20


def test_a_buffer_that_the_user_never_filled_is_found():
    def scatter(source):
        total = torch.empty(4, 3)  # allocate
        return total.index_add_(0, torch.tensor([0, 2]), source)

    with lowtide.audit() as audit:
        partly = torch.empty(4, 3)
        partly[:2] = F.dropout(torch.ones(2, 3))
        torch.addmm(torch.empty(2, 2), partly[:2], partly[:2].T, beta=0)
        assert not audit.findings
        scatter(torch.ones(2, 3))
    (finding,) = audit.findings
    assert (finding.kind, finding.op) == ("stale-memory", "aten.index_add_.default")
    assert line_of(scatter, "allocate") in finding.message


def test_an_op_that_only_mps_has_gets_a_reference():
    def backward(x, gradient, weight, wanted):
        return gradient @ weight, 3 * gradient.T @ x, gradient.sum(0)

    x, gradient, weight = torch.randn(5, 3), torch.randn(5, 2), torch.randn(2, 3)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("linear_backward", backward, "CPU")
        with lowtide.audit() as audit:
            torch.ops.aten.linear_backward(x, gradient, weight, [True] * 3)
    assert "output 1 is off by 200%" in audit.findings[0].message
