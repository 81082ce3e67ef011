"""An audit checks custom Functions against finite differences, and leaves no trace of it."""

import lowtide
import pytest
import torch
import torch.distributed as dist
from audit_faults import line_of, planted, scaled
from torch import nn
from torch.autograd import Function

pytestmark = pytest.mark.cpu


def custom(forward, derivative):
    class Custom(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return forward(x)

        @staticmethod
        def backward(ctx, gradient):
            return gradient * derivative(*ctx.saved_tensors)

    return Custom


def audited(apply, dtype=torch.float32, **options):
    x = torch.randn(16, 8, dtype=dtype).relu().requires_grad_()
    with lowtide.audit(**options) as audit:
        apply(x * 3).sum().backward()  # call
    return audit


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_derivative_that_is_one_percent_off_is_named(dtype):
    # Bound before the audit, as programs do when they are imported.
    apply = custom(torch.sin, lambda x: 1.01 * x.cos()).apply
    (finding,) = audited(apply, dtype).findings
    assert all(audited(apply, dtype).findings for _ in range(3))
    assert (finding.kind, finding.op, finding.phase) == ("formula", "Custom", "backward")
    assert (finding.location, finding.shapes) == (line_of(audited, "call"), [(16, 8)])
    assert finding.error == pytest.approx(0.01, rel=0.01)


def float32_only(x):
    return x @ torch.eye(8)


SOUND = {
    "smooth": (torch.sin, torch.cos),
    "steep": (lambda x: (40 * x).sin(), lambda x: 40 * (40 * x).cos()),
    "kinks at the inputs": (torch.relu, lambda x: x > 0),
    "float32 inside": (lambda x: x.float().exp().to(x.dtype), torch.exp),
    "bfloat16 inside": (lambda x: x.bfloat16().square().to(x.dtype), lambda x: 2 * x),
    "float32 only": (float32_only, torch.ones_like),
    "through NumPy": (lambda x: torch.from_numpy(x.detach().numpy() ** 2), lambda x: 2 * x),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_function_is_no_finding(name):
    assert audited(custom(*SOUND[name]).apply).findings == []


def test_a_function_without_float64_is_checked_in_float32():
    (finding,) = audited(custom(float32_only, lambda x: 2).apply).findings
    assert finding.error == pytest.approx(1, rel=0.05)


def test_a_straight_through_estimator_can_be_excused():
    rounding = custom(torch.round, torch.ones_like)
    assert "ignore=[Custom]" in audited(rounding.apply).findings[0].help
    for excuse in (rounding, [rounding], "Custom", rounding.apply):
        assert audited(rounding.apply, ignore=excuse).findings == []


def test_the_argument_with_a_missing_gradient_is_named():
    class Scale(Function):
        @staticmethod
        def forward(label, x, factor):
            return x * factor

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(inputs[2])

        @staticmethod
        def backward(ctx, gradient):
            return None, gradient * ctx.saved_tensors[0], None

    factor = nn.Parameter(torch.zeros(8))
    (finding,) = audited(lambda x: Scale.apply("name", x, factor)).findings
    assert "argument 2 is zero or missing" in finding.message


def test_a_faulty_kernel_inside_is_not_blamed_on_the_formula():
    with planted("cos", scaled(2)):
        (finding,) = audited(custom(torch.sin, torch.cos).apply).findings
    assert (finding.op, finding.location) == ("aten.cos.default", line_of(audited, "call"))


def test_probing_leaves_generators_buffers_and_weights_alone():
    def step(block):
        torch.manual_seed(0)
        layer, own, calls = nn.Linear(8, 8), torch.Generator(), torch.zeros(())

        class Noisy(Function):
            @staticmethod
            def forward(ctx, x):
                ctx.noise = torch.rand(8) + torch.rand(8, generator=own)
                return x.mul_(ctx.noise) if ctx.mark_dirty(x) is None else None

            @staticmethod
            def backward(ctx, gradient):
                return gradient * ctx.noise

        class Recomputing(Function):
            @staticmethod
            def forward(ctx, x):
                ctx.x = x.detach().requires_grad_()
                return layer(x)

            @staticmethod
            def backward(ctx, gradient):
                with torch.enable_grad():
                    layer(ctx.x).backward(gradient)
                return ctx.x.grad

        counting = custom(lambda x: x + 0 * calls.add_(1), torch.ones_like)
        x = torch.randn(4, 8, requires_grad=True)
        with block:
            counting.apply(Recomputing.apply(Noisy.apply(x * 2))).square().sum().backward()
        return x.grad, layer.weight.grad, calls, own.get_state(), torch.get_rng_state()

    audit = lowtide.audit()
    torch.testing.assert_close(step(audit), step(torch.enable_grad()), rtol=0, atol=0)
    assert audit.findings == []
    assert {"Custom", "Recomputing"} <= audit.unchecked.keys() and "Noisy" not in audit.unchecked


def test_a_function_that_communicates_is_exempt():
    def summed(x):
        dist.all_reduce(twos := torch.full_like(x, 2))
        return twos

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        audit = audited(custom(torch.clone, summed).apply)
    finally:
        dist.destroy_process_group()
    assert audit.findings == []
    assert audit.unchecked["Custom"] == audit.unchecked["c10d.allreduce_.default"] == 1
