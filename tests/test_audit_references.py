"""The reference shares no fault with the kernel, and repair replaces only what is proven wrong."""

import contextlib
import runpy

import lowtide
import pytest
import torch
import torch.nn.functional as F
from audit_faults import EVERY_FLOAT, line_of, planted, relative, scaled

pytestmark = pytest.mark.cpu


@pytest.mark.parametrize("dtype", EVERY_FLOAT)
def test_a_fault_with_strides_in_every_dtype_is_named_and_repaired(dtype):
    def ignoring_strides(kernel, x):
        return kernel(x.as_strided(x.shape, (x.shape[1], 1)))

    x = torch.randn(6, 8, dtype=dtype).T
    with planted("cos", ignoring_strides, EVERY_FLOAT), lowtide.audit(repair=True) as audit:
        found = x.cos()
    assert [it.trigger for it in audit.findings] == ["strides: right when `self` is contiguous"]
    torch.testing.assert_close(found, x.cos())


def test_a_fused_update_whose_gradient_has_other_strides():
    def updated(fused):
        weight = torch.zeros(8, 16).T.requires_grad_()
        weight.grad = torch.linspace(-1, 1, 128).view(16, 8)
        torch.optim.SGD([weight], fused=fused).step()  # update
        return weight.detach()

    with lowtide.audit(repair=True) as audit:
        repaired = updated(True)
    # Only some releases of PyTorch have this fault.
    is_wrong = relative(updated(True), updated(False)) > 0.01
    expected = [("aten._fused_sgd_.default", line_of(updated, "update"))]
    assert [(it.op, it.location) for it in audit.findings] == expected * is_wrong
    torch.testing.assert_close(repaired, updated(False))


def test_instance_norm_with_a_channels_last_gradient():
    def gradient(x):
        y = F.instance_norm(x := x.clone().requires_grad_())  # norm
        return torch.autograd.grad(y, x, weights)[0]

    x, weights = torch.randn(1, 4, 6, 6), torch.randn(1, 6, 6, 4).permute(0, 3, 1, 2)
    with lowtide.audit(repair=True) as audit:
        repaired = gradient(x)
    plain, weights = gradient(x), weights.contiguous()
    # Only some releases of PyTorch have this fault.
    expected = [("aten.native_batch_norm_backward.default", line_of(gradient, "norm"))]
    is_wrong = relative(plain, gradient(x)) > 0.01
    assert [(it.op, it.location) for it in audit.findings] == expected * is_wrong
    assert relative(repaired, gradient(x)) < 1e-5


@pytest.mark.parametrize("name", ["silu", "silu_backward"])
def test_a_fault_in_every_dtype_and_layout_is_found_by_the_decomposition(name, tmp_path):
    x = torch.randn(200, 100, requires_grad=True)
    with planted(name, scaled(1.01), EVERY_FLOAT):
        (plain,) = torch.autograd.grad(F.silu(x).square().sum(), x)
        with lowtide.audit(repair=True) as audit:
            (found,) = torch.autograd.grad(F.silu(x).square().sum(), x)
        (finding,) = audit.findings
        script = finding.save(tmp_path)
        with pytest.raises(AssertionError, match="disagrees"):
            runpy.run_path(script, run_name="__main__")
    runpy.run_path(script, run_name="__main__")
    assert (finding.op, finding.error) == (f"aten.{name}.default", pytest.approx(0.01, rel=0.01))
    assert "decomposition" in finding.message and not finding.repaired
    assert torch.equal(found, plain)


def one_by_one(kernel, gradient, indices, rows, *args):
    total = gradient.new_zeros(rows, gradient.shape[-1])
    for index, row in zip(indices.tolist(), gradient, strict=True):
        total[index] += row
    return total


@pytest.mark.parametrize(("count", "is_wrong"), [(64, False), (600, True)])
def test_a_sum_in_too_few_bits_is_named_and_repaired(count, is_wrong):
    table = torch.ones(8, 2, dtype=torch.bfloat16, requires_grad=True)
    ids = torch.cat([torch.arange(8), torch.zeros(count - 1).long()])
    with (
        planted("embedding_dense_backward", one_by_one, [torch.bfloat16]),
        lowtide.audit(repair=True) as audit,
    ):
        F.embedding(ids, table).sum().backward()
    assert [it.cause for it in audit.findings] == ["low-precision-sum"] * is_wrong
    assert table.grad[:, 0].tolist() == [count, *[1] * 7]


def test_a_decomposition_with_the_same_short_sum_is_no_excuse():
    x = torch.ones(800, dtype=torch.bfloat16, requires_grad=True)
    with lowtide.audit(repair=True):
        x.unfold(0, 400, 1).sum().backward()
    assert x.grad.max() == 400


HEALTHY = {
    "nearest": lambda x: F.interpolate(x.view(1, 2, 32, 32), size=(82, 110)),
    "nearest-exact": lambda x: F.interpolate(x.view(1, 1024, 2), size=41, mode="nearest-exact"),
    "nearest after relu": lambda x: F.interpolate(x.view(1, 2, 32, 32).relu(), scale_factor=1.7),
    "a scale near 1": lambda x: F.interpolate(x[None, :2], scale_factor=1.01, mode="linear"),
    "a scale near 2": lambda x: F.interpolate(x.view(1, 2, 32, 32), scale_factor=2.02),
    "windows placed in bfloat16": lambda x: F.fractional_max_pool2d(
        x.bfloat16()[None], 2, (21, 43), _random_samples=torch.full((1, 1, 2), 0.45).bfloat16()
    ),
    "cancellation in float64": lambda x: F.group_norm(
        (x.double() + 100).view(2, 16, 16, 4).movedim(3, 1), 2
    ),
    "distances to itself": lambda x: torch.cdist(x, x),
    "distances to its copy": lambda x: torch.cdist(x + 100, x + 100),
    "a bound that rounds to 1": lambda x: (x * 60).sigmoid().logit(1e-8).clamp(-30, 30),
    "a bound that holds": lambda x: x.clamp(0, 1).logit(1e-3),
    "a bound in bfloat16": lambda x: x.bfloat16().clamp(0, 1).logit(1e-3),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_repair_leaves_a_healthy_kernel_alone(name):
    def step():
        y = HEALTHY[name](x)
        return y, torch.autograd.grad(y, x, torch.linspace(0, 1, y.numel()).view(y.shape))

    x = torch.randn(32, 64, requires_grad=True)
    with lowtide.audit(repair=True) as audit:
        found = step()
    assert audit.findings == []
    torch.testing.assert_close(found, step(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("op", "name"),
    [
        ("upsample_nearest2d", "nearest"),
        ("upsample_nearest2d", "a scale near 2"),
        ("_euclidean_dist", "distances to itself"),
        ("logit", "a bound that holds"),
    ],
)
def test_such_a_kernel_is_still_found_when_it_is_wrong(op, name):
    with planted(op, scaled(1.02)), lowtide.audit() as audit:
        HEALTHY[name](torch.randn(32, 64))
    assert [it.op for it in audit.findings] == [f"aten.{op}.default"]


def test_a_culprit_keeps_the_results_that_are_not_proven_wrong():
    def wrong_when_short(kernel, x, *args, **kwargs):
        return kernel(x, *args, **kwargs) * (2 if len(x) < 9 else 1)

    x = torch.randn(999) * 1e4
    cancelling, ones = torch.cat([x, -x.roll(5)]), torch.ones(8)
    with planted("sum.dim_IntList", wrong_when_short), lowtide.audit(repair=True) as audit:
        found = ones.sum(0), cancelling.sum(0)
    assert found == (8, cancelling.sum(0)) and found[1] != 0
    assert [it.count for it in audit.findings] == [1]


@pytest.mark.parametrize("order", [1, -1])
def test_tiled_ops_are_checked_on_their_tiles(order):
    def step(around):
        audit = lowtide.audit()
        outer, inner = [audit, lowtide.Budget(extra="min")][::order]
        with outer, inner:
            with around():
                loss = F.cross_entropy(x.sin() @ head, torch.arange(384))
            loss.backward()
        return [it.op for it in audit.findings], audit.unchecked.get("tiled ops")

    x, head = torch.randn(384, 4, requires_grad=True), torch.randn(4, 1500, requires_grad=True)
    assert step(contextlib.nullcontext) == ([], 1)
    with planted("_log_softmax", scaled(1.5)):
        assert step(contextlib.nullcontext) == (["aten._log_softmax.default"], 1)
        assert step(lowtide.keep) == (["aten._log_softmax.default"], None)
