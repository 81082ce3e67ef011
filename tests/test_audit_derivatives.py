"""An audit checks PyTorch's own derivative formulas against finite differences."""

import lowtide
import pytest
import torch
import torch.nn.functional as F
from audit_faults import EVERY_FLOAT, line_of, planted, relative, scaled

pytestmark = pytest.mark.cpu


def audited(function, x, **options):
    with lowtide.audit(**options) as audit:
        function(x.requires_grad_()).square().sum().backward()
    return audit


def ctc(log_probs):
    targets = torch.tensor([[1, 2, 2], [4, 3, 1]])
    return F.ctc_loss(log_probs, targets, (10, 8), (3, 2))  # loss


@pytest.mark.parametrize("before", [lambda x: x, lambda x: x.log_softmax(2) * 0.7])
def test_ctc_on_what_no_log_softmax_has_made_is_named(before):
    (finding,) = audited(lambda x: ctc(before(x)), torch.randn(10, 2, 5)).findings
    assert (finding.kind, finding.op) == ("formula", "aten._ctc_loss.default")
    assert (finding.phase, finding.location) == ("backward", line_of(ctc, "loss"))
    assert "`log_probs`" in finding.message and "log_softmax" in finding.help


def test_a_leaf_is_not_kept_normalized_by_anything():
    leaf = torch.randn(2, 10, 5).log_softmax(2)
    assert len(audited(lambda x: ctc(x.transpose(0, 1)), leaf).findings) == 1


def into_slots(x):
    return torch.zeros(3, 2, 5).index_copy(0, torch.tensor([0, 1, *[2] * 8]), x)


SOUND = {
    "ctc": lambda x: ctc(x.log_softmax(2)),
    "ctc in two steps": lambda x: ctc(x.softmax(2).log()),
    "ctc after bfloat16": lambda x: ctc(x.bfloat16().log_softmax(2).float()),
    "symmetric": lambda x: torch.linalg.cholesky(x.mT @ x + torch.eye(5)),
    "a padding row": lambda x: F.embedding(torch.arange(4), x[:, 0], padding_idx=1),
    "an estimator": lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 0, -8, 7),
    "ties and kinks": lambda x: x.round().add(x - x.detach()).abs().amax(0),
    "a median of ties": lambda x: (x - x.detach() + 1)[:5, 0, 0].median(0).values,
    "a gradient of zero": lambda x: F.layer_norm(x[..., None] + 1e3, (1,), x[0, 0, :1]) + 1,
    "fine stairs": lambda x: (x * 1e3).round(decimals=3) + x.div(1e-9, rounding_mode="floor"),
    "many periods": lambda x: (x * 1e9).sin(),
    "a slot that is thrown away": lambda x: into_slots(x)[:2],
}


@pytest.mark.parametrize("name", SOUND)
def test_a_gradient_that_is_right_or_deliberate_is_no_finding(name):
    assert audited(SOUND[name], torch.randn(10, 2, 5)).findings == []


def test_overwritten_rows_that_get_a_gradient_are_named():
    x = torch.randn(10, 2, 5)
    assert [it.op for it in audited(into_slots, x).findings] == ["aten.index_copy.default"]
    assert audited(into_slots, x, ignore="aten.index_copy").findings == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_backward_with_no_decomposition_is_held_against_its_forward(dtype):
    x = torch.randn(64, 3, 9, 9, dtype=dtype)
    with planted("avg_pool2d_backward", scaled(1.01), (*EVERY_FLOAT, dtype)):
        (finding,) = audited(lambda x: F.avg_pool2d(x, 2), x).findings
    assert (finding.op, finding.shapes) == ("aten.avg_pool2d.default", [x.shape])
    assert finding.error == pytest.approx(0.01, rel=0.01)


def test_the_check_leaves_a_budget_and_the_gradients_alone():
    x = torch.randn(10, 2, 5, requires_grad=True)
    with lowtide.audit() as audit, lowtide.Budget(extra="min"):
        (found,) = torch.autograd.grad(ctc(x.sin()), x)
    assert len(audit.findings) == 1
    assert relative(found, torch.autograd.grad(ctc(x.sin()), x)[0]) == 0
