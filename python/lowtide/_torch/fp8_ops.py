"""An FP8 linear layer as opaque, pure ops and the Function that joins them.

A compiler that can see inside would decode in forward and save the result, which loses the whole
saving. Opaque ops also give a budget something to replay. On FP8 hardware, the
traced ops show a compiler the quantizing and nothing else.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

from lowtide._compat import C
from lowtide._torch import describe, fp8_fusible
from lowtide._torch.fp8_kernels import (
    Quantized,
    count_scales,
    dequantize,
    multiply,
    quantize,
    quantize_by,
    scalings_of,
    scheme_of,
)

_library = torch.library.Library("lowtide", "FRAGMENT")


def _register(name: str, kernel: Callable[..., Any], key: str) -> Any:
    _library.define(name + torch.library.infer_schema(kernel, mutates_args=()))
    _library.impl(name, kernel, key)
    return getattr(torch.ops.lowtide, name).default


def _define(name: str, kernel: Callable[..., Any], shapes: Callable[..., Any]) -> Any:
    def on_meta(first: Tensor, *rest: Any) -> Any:
        # A real meta tensor takes the hardware's path, so that its rules are checked.
        return (shapes if isinstance(first, FakeTensor) else kernel)(first, *rest)

    op = _register(name, kernel, "CompositeExplicitAutograd")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"lowtide::{name}", on_meta, lib=_library)
    describe.TRUSTED_OPS.add(f"lowtide::{name}")
    return op


def _quantize(matrix: Tensor, recipe: str) -> tuple[Tensor, Tensor]:
    codes, scales, _ = quantize(matrix.detach(), scheme_of(recipe, False))
    return codes.contiguous(), scales


def _quantize_shapes(matrix: Tensor, recipe: str) -> tuple[Tensor, Tensor]:
    count = count_scales(matrix, scheme_of(recipe, False))
    codes = matrix.new_empty(matrix.shape, dtype=torch.uint8)
    return codes, matrix.new_empty(count, 1, dtype=torch.float32)


def _quantize_both(x: Tensor, weight: Tensor, recipe: str) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    matrices = [x.detach(), weight.detach()]
    first, second = map(
        quantize_by, matrices, scalings_of(matrices, [scheme_of(recipe, False)] * 2)
    )
    return first.codes, first.scales, second.codes, second.scales


def _quantize_both_shapes(x: Tensor, weight: Tensor, recipe: str) -> Any:
    return *_quantize_shapes(x, recipe), *_quantize_shapes(weight, recipe)


def _share_launches(matrix: Tensor, weight: Tensor, recipe: str) -> bool:
    """The CPU has no launches to save, and multipliers for every row would add to the peak."""
    is_empty = matrix.numel() == 0 or weight.numel() == 0
    return not (weight.is_cpu or is_empty or recipe == "rowwise")


def _dequantize(codes: Tensor, scales: Tensor, recipe: str, dtype: torch.dtype) -> Tensor:
    return dequantize(Quantized(codes, scales, scheme_of(recipe, False)), dtype).contiguous()


def _forward(
    x: Tensor,
    x_scales: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None,
    recipe: str,
    dtype: torch.dtype,
) -> Tensor:
    scheme = scheme_of(recipe, False)
    operands = Quantized(x, x_scales, scheme), Quantized(weight, weight_scales, scheme)
    return multiply(*operands, dtype, None if bias is None else bias.detach())


def _backward(
    grad: Tensor,
    x: Tensor | None,
    x_scales: Tensor | None,
    weight: Tensor | None,
    weight_scales: Tensor | None,
    recipe: str,
    x_dtype: torch.dtype,
    weight_dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """The gradient of `x` if `weight` is given, as codes or not, and of `weight` if `x` is."""
    forward, backward = scheme_of(recipe, False), scheme_of(recipe, True)
    whole, scaling = None, None
    # A write through `.data` may have changed the weight's peak since forward.
    if weight is not None and weight_scales is None and _share_launches(grad, weight, recipe):
        own, scaling = scalings_of([grad, weight.detach()], [backward, forward])
        whole = quantize_by(grad, own)
    elif not backward.by_rows:
        whole = quantize(grad, backward)
    ones = functools.cache(lambda count: grad.new_ones(count, 1, dtype=torch.float32))

    def product(is_turned: bool, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        if whole is None:
            # Row scales lie along the axis that is summed over, so they go into the gradient.
            left = quantize(grad.t() if is_turned else grad, backward, weights=scales)
            scales = ones(codes.shape[1])
        else:
            left = whole._replace(codes=whole.codes.t()) if is_turned else whole
        return multiply(left, Quantized(codes.t(), scales, forward), dtype)

    x_grad, weight_grad = grad.new_empty(0), grad.new_empty(0)
    if x is not None and x_scales is not None:
        weight_grad = product(True, x, x_scales, weight_dtype)
    if weight is not None:
        if weight_scales is None and (weight.is_cpu or weight.numel() == 0):
            weight, weight_scales = _quantize(weight, recipe)
        elif weight_scales is None:
            scaling = scaling or scalings_of([weight.detach()], [forward])[0]
            weight, weight_scales, _ = quantize_by(weight.detach(), scaling, is_summed_by_rows=True)
        x_grad = product(False, weight, weight_scales, x_dtype)
    return x_grad, weight_grad


def _backward_shapes(grad: Tensor, x: Any, _: Any, weight: Any, *rest: Any) -> Any:
    (rows, features), (x_dtype, weight_dtype) = grad.shape, rest[-2:]
    x_grad, weight_grad = grad.new_empty(0), grad.new_empty(0)
    if x is not None:
        weight_grad = grad.new_empty(features, x.shape[1], dtype=weight_dtype)
    if weight is not None:
        x_grad = grad.new_empty(rows, weight.shape[1], dtype=x_dtype)
    return x_grad, weight_grad


def _grad_product(
    grad: Tensor,
    grad_scales: Tensor,
    other: Tensor,
    other_scales: Tensor,
    recipe: str,
    dtype: torch.dtype,
) -> Tensor:
    left = Quantized(grad, grad_scales, scheme_of(recipe, True))
    return multiply(left, Quantized(other, other_scales, scheme_of(recipe, False)), dtype)


def _product_shapes(left: Tensor, _: Tensor, right: Tensor, *rest: Any) -> Tensor:
    return left.new_empty(left.shape[0], right.shape[0], dtype=rest[-1])


def _traced_quantize(matrix: Tensor, recipe: str, revision: int) -> tuple[Tensor, Tensor]:
    if fp8_fusible.suits(matrix):
        return fp8_fusible.quantize(matrix, scheme_of(recipe, False))
    codes, scales = quantize_op(matrix, recipe)
    return codes, scales


def _traced_backward(
    grad: Tensor,
    x: Tensor | None,
    x_scales: Tensor | None,
    weight: Tensor | None,
    weight_scales: Tensor | None,
    recipe: str,
    x_dtype: torch.dtype,
    weight_dtype: torch.dtype,
    revision: int,
) -> tuple[Tensor, Tensor]:
    if not fp8_fusible.suits(grad, x, weight):
        saved = x, x_scales, weight, weight_scales
        x_grad, weight_grad = _backward_op(grad, *saved, recipe, x_dtype, weight_dtype)
        return x_grad, weight_grad
    product = functools.partial(fp8_fusible.product, _grad_product_op, grad)
    x_grad, weight_grad = grad.new_empty(0), grad.new_empty(0)
    if x is not None:
        weight_grad = product(True, (x, x_scales), recipe, weight_dtype)
    if weight is not None:
        x_grad = product(False, (weight, weight_scales), recipe, x_dtype)
    return x_grad, weight_grad


quantize_op = _define("fp8_quantize", _quantize, _quantize_shapes)
_both_op = _define("fp8_quantize_both", _quantize_both, _quantize_both_shapes)
dequantize_op = _define(
    "fp8_dequantize", _dequantize, lambda codes, *rest: codes.new_empty(codes.shape, dtype=rest[-1])
)
_forward_op = _define("fp8_linear", _forward, _product_shapes)
_backward_op = _define("fp8_linear_backward", _backward, _backward_shapes)
_grad_product_op = _define("fp8_grad_product", _grad_product, _product_shapes)
# Dynamo takes each of these as one op, and the rest of the compiler sees the ops that it calls.
_traced_quantize_op = _register(
    "fp8_traced_quantize", _traced_quantize, "CompositeImplicitAutograd"
)
_traced_backward_op = _register(
    "fp8_traced_backward", _traced_backward, "CompositeImplicitAutograd"
)


class _Fp8Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any, *operands: Any) -> Any:
        *quantized, recipe, dtype, x_needs_grad, weight_needs_grad = operands
        # A weight that is there anyway is quantized again, since its codes would add to the peak.
        kept = quantized[2:] if weight is None else (weight, None)
        ctx.save_for_backward(
            *(quantized[:2] if weight_needs_grad else (None, None)),
            *(kept if x_needs_grad else (None, None)),
        )
        ctx.options = recipe, x.dtype, x.dtype if weight is None else weight.dtype
        return _forward_op(*quantized, bias, recipe, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "an FP8 layer has no second derivative, so create_graph=True cannot pass through "
                "it\nhelp: leave such layers out with lowtide.fp8.convert(model, only=...)"
            )
        for_x, for_weight = _is_needed(ctx, 0), _is_needed(ctx, 1)
        grads = [None, None, grad.sum(0) if ctx.needs_input_grad[2] else None]
        if for_x or for_weight:
            saved, nothing = ctx.saved_tensors, (None, None)
            x, weight = saved[:2] if for_weight else nothing, saved[2:] if for_x else nothing
            if torch.compiler.is_compiling():
                both = _traced_backward_op(grad, *x, *weight, *ctx.options, fp8_fusible.REVISION)
            else:
                both = _backward_op(grad, *x, *weight, *ctx.options)
            grads[:2] = both[0] if for_x else None, both[1] if for_weight else None
        return *grads, *[None] * 8


def _is_needed(ctx: Any, index: int) -> Any:
    """`needs_input_grad` does not know that `autograd.grad` may ask for only some gradients."""
    if torch.compiler.is_compiling() or not ctx.needs_input_grad[index]:
        return ctx.needs_input_grad[index]
    try:
        return C._will_engine_execute_node(ctx.next_functions[index][0])
    except RuntimeError:  # It refuses to answer for a leaf that was asked for.
        return True


class _Quantized(threading.local):
    """The last input that was quantized, its state then, and its codes and scales."""

    def __init__(self) -> None:
        self.last: list[Any] = []


_quantized = _Quantized()


def _shared(x: Tensor, fresh: Sequence[Tensor], recipe: str) -> Any:
    """Lets the layers that read one activation, as q, k and v do, save one copy between them.

    The codes are held while the input lives, so saved-tensor hooks have no say in what is shared.
    A write through `.data` changes no version number, so they are brought up to date each time, as
    the saved input of a plain layer would be.
    """
    if x.grad_fn is None or not torch.is_grad_enabled():
        return fresh
    stream = torch.cuda.current_stream(x.device) if x.is_cuda else None
    state = x._version, x.untyped_storage()._cdata, x.shape, recipe, stream
    last = _quantized.last
    if not last or last[0]() is not x or last[1] != state:
        last[:] = weakref.ref(x, lambda _: last.clear()), state, fresh
        return fresh
    for old, new in zip(last[2], fresh, strict=True):
        old.data.copy_(new)
    return last[2]


def _operands(x: Tensor, rows: Tensor, weight: Tensor | None, stored: Any, recipe: str) -> Any:
    """The codes and scales of the input, and then those of the weight."""
    if torch.compiler.is_compiling():
        # It shares an input between layers by itself, if an op quantizes nothing else.
        options = recipe, fp8_fusible.REVISION
        of_weight = stored if weight is None else _traced_quantize_op(weight, *options)
        return *_traced_quantize_op(rows, *options), *of_weight
    if weight is None or not _share_launches(rows, weight, recipe):
        of_weight = stored if weight is None else quantize_op(weight, recipe)
        return *_shared(x, quantize_op(rows, recipe), recipe), *of_weight
    both = _both_op(rows, weight, recipe)
    return *_shared(x, both[:2], recipe), *both[2:]


def linear(
    x: Tensor, weight: Tensor | None, stored: Any, bias: Tensor | None, recipe: str
) -> Tensor:
    """`torch.nn.functional.linear` in FP8. Without a `weight`, `stored` is its codes and scales."""
    kind = x.device.type
    is_cast = kind != "meta" and torch.is_autocast_enabled(kind) and x.dtype != torch.float64
    dtype = torch.get_autocast_dtype(kind) if is_cast else x.dtype
    rows = x.unsqueeze(0) if x.dim() == 1 else x.flatten(0, -2)
    # Outside the Function, so that a budget sees an op that needs gradients and starts to record.
    quantized = _operands(x, rows, weight, stored, recipe)
    needs_grad = x.requires_grad, weight is not None and weight.requires_grad
    y: Tensor = _Fp8Linear.apply(rows, weight, bias, *quantized, recipe, dtype, *needs_grad)
    return y if x.dim() == 2 else y.view(*x.shape[:-1], y.shape[1])
