"""How the CPU computes the ops that it lacks, or treats differently from CUDA.

A reference takes the op's arguments, with float32 in place of half precision. It returns the op's
first results, in any dtype, with None for those that it leaves as the host code made them.
"""

import functools

import torch
from torch.nn import functional

from mockcuda import attention, recurrent

aten = torch.ops.aten
# CUDA accumulates these in float32, and keeps their statistics so.
ACCUMULATING = {
    *("mm", "bmm", "addmm", "baddbmm", "addbmm", "addmv", "dot", "_addmm_activation"),
    *("_slow_conv2d_forward", "_slow_conv2d_backward", "slow_conv_dilated2d"),
    *("slow_conv_dilated3d", "slow_conv_transpose2d", "slow_conv_transpose3d"),
    *("native_layer_norm", "native_layer_norm_backward", "native_batch_norm_backward"),
    *("native_group_norm", "native_group_norm_backward"),
}


def find(op):
    """The reference for `op`, or None if the CPU's own kernel will do."""
    name = op.overloadpacket.__name__
    if name in ACCUMULATING and op._schema.overload_name.startswith("dtype"):
        return functools.partial(_without_out_dtype, op.overloadpacket)
    return _REFERENCES.get(name) and functools.partial(_without_outs, _REFERENCES[name])


def _without_outs(reference, *args, **kwargs):
    return reference(*args, **{key: it for key, it in kwargs.items() if not torch.is_tensor(it)})


def _without_out_dtype(op, *args, **kwargs):
    return op(*(it for it in args if not isinstance(it, torch.dtype)), **kwargs)


def _depthwise(x, weight, kernel_size, bias, stride, padding, dilation):
    convolve = functional.conv2d if x.dim() == 4 else functional.conv3d
    return convolve(x, weight, bias, stride, padding, dilation, groups=x.size(1))


def _rms_norm(x, shape, weight, eps):
    dims = list(range(-len(shape), 0))
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    rstd = (x.square().mean(dims, keepdim=True) + eps).rsqrt()
    return x * rstd if weight is None else x * rstd * weight, rstd


def _rms_norm_backward(grad, x, shape, rstd, weight, wanted):
    dims, normed = list(range(-len(shape), 0)), x * rstd
    scaled = grad if weight is None else grad * weight
    grad_x = (scaled - normed * (scaled * normed).mean(dims, keepdim=True)) * rstd
    return grad_x, (grad * normed).sum_to_size(shape)


def _fused_dropout(x, keep, generator=None):
    return torch.native_dropout(x, 1 - keep, True)


def _embedding_bag(weight, indices, offsets, *options):
    """CUDA always says which bag each index is in, which the CPU often leaves for backward."""
    result, _, _, winners = aten._embedding_bag(weight, indices, offsets, *options)
    bags = torch.bucketize(torch.arange(len(indices)), offsets, right=True) - 1
    padding = options[5] if len(options) > 5 else -1
    sizes = bags[indices != padding].bincount(minlength=len(offsets))
    return result, bags, sizes, winners


def _softmax_backward(op):
    return lambda grad, result, dim, input_dtype: op(grad, result, dim, grad.dtype)


def _batch_norm(x, weight, bias, mean, variance, is_training, momentum, eps):
    results = aten.native_batch_norm(x, weight, bias, mean, variance, is_training, momentum, eps)
    # In evaluation, only CUDA returns statistics.
    return results if is_training else (results[0], mean, (variance + eps).rsqrt())


_REFERENCES = {
    "native_batch_norm": _batch_norm,
    "_conv_depthwise2d": _depthwise,
    "conv_depthwise3d": _depthwise,
    "_fused_dropout": _fused_dropout,
    "_masked_scale": lambda x, mask, scale: x * mask * scale,
    "_fused_rms_norm": _rms_norm,
    "_fused_rms_norm_backward": _rms_norm_backward,
    "_embedding_bag": _embedding_bag,
    "log_sigmoid_backward": lambda grad, x, buffer: grad * (-x).sigmoid(),
    "_softmax": lambda x, dim, widen: x.softmax(dim),
    "_log_softmax": lambda x, dim, widen: x.log_softmax(dim),
    "_softmax_backward_data": _softmax_backward(aten._softmax_backward_data),
    "_log_softmax_backward_data": _softmax_backward(aten._log_softmax_backward_data),
    "_scaled_dot_product_flash_attention": attention.flash,
    "_scaled_dot_product_flash_attention_backward": attention.flash_backward,
    "_scaled_dot_product_efficient_attention": attention.efficient,
    "_scaled_dot_product_efficient_attention_backward": attention.efficient_backward,
    "_thnn_fused_lstm_cell": recurrent.lstm,
    "_thnn_fused_lstm_cell_backward_impl": recurrent.lstm_backward,
    "_thnn_fused_gru_cell": recurrent.gru,
    "_thnn_fused_gru_cell_backward": recurrent.gru_backward,
}
