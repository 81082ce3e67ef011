"""Quantizing as plain ops, which a compiler fuses with each other and with their neighbours.

The formulas are those of `fp8_kernels`. Products stay opaque, so the compiler never sees a decoded
matrix that it could save.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from lowtide._native import fp8 as native
from lowtide._torch import fp8_kernels
from lowtide._torch.fp8_kernels import scheme_of

# The compiler's cache knows only the ops' names and arguments. Raise this when a formula changes.
REVISION = 1


def suits(*matrices: Tensor | None) -> bool:
    """Triton casts to FP8 only on FP8 hardware, and an empty matrix has no maximum."""
    # It imports SymPy, which a compiler has done already.
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return all(
        fp8_kernels.engine_of(it.device).name == "scaled" and statically_known_true(it.numel() > 0)
        for it in matrices
        if it is not None
    )


def quantize(
    matrix: Tensor, scheme: native.Scheme, turns_codes: bool = False
) -> tuple[Tensor, Tensor]:
    """Its contiguous codes, or those of its transpose, and its scales."""
    matrix = matrix.detach().float()
    peaks = matrix.abs().amax((1,) if scheme.by_rows else (0, 1), keepdim=True)
    multipliers = torch.full_like(peaks, scheme.largest) / peaks.clamp_min(scheme.least_peak)
    scaled, scales = matrix * multipliers, multipliers.reciprocal()
    return _cast(scaled.t() if turns_codes else scaled, scheme), scales


def _cast(scaled: Tensor, scheme: native.Scheme) -> Tensor:
    dtype: torch.dtype = getattr(torch, scheme.dtype)
    # A fused kernel may find a finite peak in float32, and then store an infinity in float16.
    # Triton's cast would turn that into the largest code, and hide it from a GradScaler.
    scaled = scaled.masked_fill(scaled.isinf(), torch.nan)
    return scaled.to(dtype, memory_format=torch.contiguous_format).view(torch.uint8)


def product(
    multiply: Callable[..., Tensor],
    grad: Tensor,
    is_turned: bool,
    saved: tuple[Tensor, Tensor | None],
    recipe: str,
    dtype: torch.dtype,
) -> Tensor:
    """`grad @ saved`, or `grad.T @ saved`. A saved matrix without scales is not quantized yet."""
    forward, backward = scheme_of(recipe, False), scheme_of(recipe, True)
    matrix, scales = _in_backward(saved[0], grad), saved[1]
    if scales is None:
        right, scales = quantize(matrix, forward, turns_codes=True)
    else:
        right = matrix.t().contiguous()
    if backward.by_rows:
        # Row scales lie along the axis that is summed over, so they go into the gradient.
        left = quantize((grad.t() if is_turned else grad).float() * scales.t(), backward)
        scales = scales.new_ones(right.shape[0], 1)
    else:
        # Only the codes are turned, so the compiler finds one peak for both products.
        left = quantize(grad, backward, turns_codes=is_turned)
    return multiply(*left, right, scales, recipe, dtype)


def _in_backward(saved: Tensor, grad: Tensor) -> Tensor:
    """The same values, as if they depended on the gradient. Otherwise the compiler would make a
    weight's codes and a transposed copy in forward, and save them."""
    return saved.masked_fill(grad[:1, :1].abs() < 0, 0)
