"""The FP8 codec of each engine against PyTorch's own casts."""

import pytest
import torch
from lowtide._native import fp8 as native
from lowtide._torch import fp8_fusible
from lowtide._torch import fp8_kernels as kernels

pytestmark = pytest.mark.cpu
E4M3, E5M2, BY_ROWS = (
    kernels.scheme_of(*it)
    for it in [("tensorwise", False), ("tensorwise", True), ("rowwise", True)]
)
HALVES = [torch.bfloat16, torch.float16]


@pytest.fixture(params=["cpu", "mps", "meta"], autouse=True)
def engine(request, monkeypatch):
    """What that kind of device would run, on CPU tensors."""
    monkeypatch.setattr(kernels, "engine_of", lambda _: native.Engine(request.param, None))


@pytest.mark.parametrize("scheme", [E4M3, E5M2])
@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
@pytest.mark.parametrize("scale", [1.0, 3.3, 1e-4])
@pytest.mark.parametrize("width", [256, 8])  # Whole vectors, and what is left at a row's end.
def test_all_256_codes_decode_as_pytorch_does(scheme, dtype, scale, width):
    quantized = kernels.Quantized(
        torch.arange(256).byte().view(-1, width), torch.tensor([[scale]]), scheme
    )
    expected = (quantized.as_float8().float() * quantized.scales).to(dtype)
    found = kernels.dequantize(quantized, dtype)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("scheme", [E4M3, E5M2])
@pytest.mark.parametrize("dtype", HALVES)
def test_every_half_precision_value_in_range_encodes_as_pytorch_does(scheme, dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    values = values[values.abs() <= scheme.largest][None]
    codes, scales, _ = kernels.quantize(values, scheme)
    assert scales.item() == 1
    assert torch.equal(codes, values.to(getattr(torch, scheme.dtype)).view(torch.uint8))


@pytest.mark.parametrize("scheme", [E4M3, E5M2, BY_ROWS])
@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
def test_any_stride_gives_the_codes_and_scales_of_the_eager_steps(scheme, dtype):
    base = (torch.randn(70, 90) * torch.randn(70, 90).exp()).to(dtype)
    views = [base, base.t(), base[3:, 5:-9], base[::2, ::3], base[:1].t(), base[:, 4:5]]
    for matrix in [*views, base[0].expand(7, 90), base[0, 0].expand(5, 6)]:
        weights = torch.rand(matrix.shape[1], 1) if scheme.by_rows else None
        weighted = matrix.float() * (weights.t() if scheme.by_rows else 1)
        peaks = weighted.abs().amax(1 if scheme.by_rows else (0, 1), keepdim=True)
        multipliers = (scheme.largest / peaks.double()).float()
        quantized = kernels.quantize(matrix, scheme, weights)
        expected = (weighted * multipliers).to(getattr(torch, scheme.dtype))
        assert torch.equal(quantized.codes, expected.view(torch.uint8))
        assert torch.equal(quantized.scales, 1 / multipliers)
        values = expected.float() * quantized.scales
        assert torch.equal(kernels.dequantize(quantized, torch.float32), values)


@pytest.mark.parametrize("scheme", [E4M3, E5M2, BY_ROWS])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, *HALVES])
@pytest.mark.parametrize("size", [0.0, 2.0**-130, 1e-33, 1.0, 1e3])
@pytest.mark.parametrize("shape", [(70, 90), (70, 1), (1, 1)])
def test_sharing_launches_gives_the_bits_of_the_codec(scheme, dtype, size, shape):
    matrices = [(torch.randn(shape) * size).to(dtype), torch.randn(90, 13).t()]
    scalings = kernels.scalings_of(matrices, [scheme, scheme if scheme.by_rows else E4M3])
    for matrix, scaling, is_turned in zip(matrices, scalings, (False, True), strict=True):
        found = kernels.quantize_by(matrix, scaling, is_turned)
        codes, scales = torch.empty(matrix.shape).byte(), torch.empty_like(found.scales)
        native.quantize(matrix.float().contiguous(), None, found.scheme, codes, scales, 1)
        assert torch.equal(found.codes, codes) and torch.equal(found.scales, scales)


@pytest.mark.parametrize("scheme", [E4M3, BY_ROWS])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_matrix_that_is_not_finite_spoils_no_other(scheme, bad):
    matrices = [torch.full((3, 5), bad), torch.ones(3, 5)]
    both = map(kernels.quantize_by, matrices, kernels.scalings_of(matrices, [scheme] * 2))
    spoiled, sound = (kernels.dequantize(it, torch.float32).isfinite() for it in both)
    assert sound.all() and not spoiled.any()


@pytest.mark.parametrize("scheme", [E4M3, E5M2, BY_ROWS])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_what_is_not_finite_is_never_hidden(scheme, bad):
    matrix = torch.ones(3, 100)
    matrix[1, 37] = bad
    values = kernels.dequantize(kernels.quantize(matrix, scheme), torch.float32)
    assert not values[1].isfinite().any()
    assert values[0].isfinite().all() == scheme.by_rows


@pytest.mark.parametrize("scheme", [E4M3, E5M2])
def test_a_fused_cast_gets_no_infinity_that_it_could_saturate(scheme):
    codes = fp8_fusible._cast(torch.tensor([torch.inf, -torch.inf, 2.0]), scheme)
    assert codes.view(getattr(torch, scheme.dtype)).float().isnan().tolist() == [True, True, False]


@pytest.mark.parametrize("scheme", [E4M3, E5M2, BY_ROWS])
@pytest.mark.parametrize("value", [0.0, 2.0**-130, 1e-30, -1e30])
def test_zeros_subnormals_and_extremes_come_back(scheme, value):
    matrix = torch.full((2, 33), value)
    values = kernels.dequantize(kernels.quantize(matrix, scheme), torch.float32)
    torch.testing.assert_close(values, matrix, rtol=1e-6, atol=0)
