"""Batch norm's replay on the CPU, from the statistics of its first run.

Finding those takes most of the kernel's time. The rest is `input * scale + (bias - mean * scale)`,
where `scale` is the weight over the standard deviation. Evaluation runs that same code.
"""

import functools

import torch
from torch import Tensor


def normalize(
    batch: Tensor, weight: Tensor | None, bias: Tensor | None, statistics: bytearray
) -> tuple[Tensor, Tensor, Tensor]:
    """The results of `native_batch_norm` in training, given the bytes of the last two."""
    mean, inverse = map(torch.clone, torch.frombuffer(statistics, dtype=torch.float32).chunk(2))
    return _scaled(batch, weight, bias, mean, inverse), mean, inverse


def _scaled(
    batch: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, inverse: Tensor
) -> Tensor:
    scale = inverse if weight is None else inverse * weight
    # With no variance and an epsilon of 1, the kernel multiplies the scale by exactly 1.
    return torch.native_batch_norm(batch, scale, bias, mean, torch.zeros_like(mean), False, 0, 1)[0]


@functools.cache
def normalizes_exactly() -> bool:
    """Whether `normalize` has the bits of this PyTorch's kernels, in both of their layouts."""
    numbers = torch.arange(2 * 37 * 9, dtype=torch.float32, device="cpu").sin()
    batch, weight, bias = numbers.view(2, 37, 3, 3), numbers[1:38], numbers[50:87]

    def agrees(batch: Tensor, weight: Tensor | None, bias: Tensor | None) -> bool:
        result, *statistics = torch.native_batch_norm(batch, weight, bias, None, None, True, 0, 0.1)
        again = _scaled(batch, weight, bias, *statistics)
        return torch.equal(again.view(torch.int32), result.view(torch.int32))

    batches = batch, batch.contiguous(memory_format=torch.channels_last)
    return all(agrees(it, *affine) for it in batches for affine in ((weight, bias), (None, None)))
