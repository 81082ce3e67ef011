"""Rounds matrices to FP8 and multiplies them, on each engine of the `lowtide-fp8` crate.

Codes are held as `uint8`, which every device has. Every `mm` writes to `out`, so autocast leaves
it alone.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from lowtide._native import fp8 as native

scheme_of = functools.cache(native.Scheme)


class Rounded(NamedTuple):
    """A matrix as codes, and a column of float32 scales: one for all rows, or one for each."""

    codes: Tensor
    scales: Tensor
    scheme: native.Scheme

    def part(self, rows: slice, columns: slice) -> "Rounded":
        scales = self.scales if len(self.scales) == 1 else self.scales[rows]
        return Rounded(self.codes[rows, columns], scales, self.scheme)

    def as_float8(self) -> Tensor:
        return self.codes.view(getattr(torch, self.scheme.dtype))


@functools.cache
def engine_of(device: torch.device) -> native.Engine:
    is_nvidia = device.type == "cuda" and torch.version.hip is None and torch.cuda.is_available()
    capability = torch.cuda.get_device_capability(device) if is_nvidia else None
    return native.Engine(device.type, capability)


def quantize(matrix: Tensor, scheme: native.Scheme, weights: Tensor | None = None) -> Rounded:
    """Rounds `matrix * weights.T`. On the host, a transposed matrix gets transposed codes."""
    engine = engine_of(matrix.device).name
    matrix = matrix.float() if matrix.dtype == torch.float64 else matrix
    if engine == "host" or matrix.numel() == 0:
        if 1 not in matrix.stride():
            matrix = matrix.contiguous()
        codes = _empty_as_it_lies(matrix, torch.uint8)
        scales = matrix.new_ones(len(matrix) if scheme.by_rows else 1, 1, dtype=torch.float32)
        if matrix.numel():
            native.quantize(matrix, weights, scheme, codes, scales, torch.get_num_threads())
        return Rounded(codes, scales, scheme)

    matrix = matrix if weights is None else matrix * weights.t()
    dims = (1,) if scheme.by_rows else (0, 1)
    peaks = torch.maximum(matrix.amax(dims, keepdim=True), -matrix.amin(dims, keepdim=True))
    peaks = peaks.float().clamp_min(scheme.least_peak).contiguous()
    # `largest / peaks` would multiply by a reciprocal, and so round twice.
    multipliers = torch.full_like(peaks, scheme.largest) / peaks
    rounded = Rounded(matrix.new_empty(matrix.shape, dtype=torch.uint8), 1 / multipliers, scheme)
    if engine == "table":
        _look_up(matrix, multipliers.expand(len(matrix), 1), rounded)
    else:
        torch.mul(matrix, multipliers, out=rounded.as_float8())
    return rounded


def _look_up(matrix: Tensor, multipliers: Tensor, rounded: Rounded) -> None:
    bounds = _tables(rounded.scheme, matrix.device)[1]
    for rows, columns, _ in _tiles(matrix, matrix.shape[1]):
        scaled = matrix[rows, columns] * multipliers[rows]
        codes = torch.bucketize(scaled.abs().contiguous(), bounds, out_int32=True)
        rounded.codes[rows, columns] = codes.add_(scaled.signbit(), alpha=0x80)


def dequantize(rounded: Rounded, dtype: torch.dtype) -> Tensor:
    """Each code's value times its scale."""
    codes, scales, scheme = rounded
    engine = engine_of(codes.device).name
    if engine == "host" and dtype != torch.float64:
        values = _empty_as_it_lies(codes, dtype)
        native.dequantize(codes, scales, scheme, values, torch.get_num_threads())
        return values
    if engine == "table":
        return _tables(scheme, codes.device)[0][codes.int()].mul_(scales).to(dtype)
    return rounded.as_float8().float().mul_(scales).to(dtype)


def multiply(left: Rounded, right: Rounded, dtype: torch.dtype) -> Tensor:
    """`left @ right.T`, as a new contiguous matrix."""
    (rows, depth), columns = left.codes.shape, len(right.codes)
    engine = engine_of(left.codes.device).name
    if rows * columns * depth == 0:
        return left.codes.new_zeros(rows, columns, dtype=dtype)
    if engine == "scaled":
        return _scaled_matmul(left, right, dtype)
    result = left.codes.new_empty(rows, columns, dtype=dtype)
    for tile_rows, tile_columns, depths in _tiles(left.codes, columns):
        tile = result[tile_rows, tile_columns]
        total = tile if dtype == torch.float32 else tile.new_empty(tile.shape, dtype=torch.float32)
        for index, stretch in enumerate(depths):
            parts = left.part(tile_rows, stretch), right.part(tile_columns, stretch)
            _add_product(total, *parts, is_first=index == 0)
        if total is not tile:
            tile.copy_(total)
    return result


def _add_product(total: Tensor, left: Rounded, right: Rounded, is_first: bool) -> None:
    if engine_of(total.device).name == "half":
        factors = left.as_float8().half(), right.as_float8().half().t()
        product = total.new_empty(total.shape)
        torch.mm(*factors, out_dtype=torch.float32, out=product)
        (total.zero_() if is_first else total).addcmul_(product.mul_(left.scales), right.scales.t())
        return
    factors = dequantize(left, torch.float32), dequantize(right, torch.float32).t()
    if is_first:
        torch.mm(*factors, out=total)
    else:
        total.addmm_(*factors)


def _scaled_matmul(left: Rounded, right: Rounded, dtype: torch.dtype) -> Tensor:
    (rows, depth), columns = left.codes.shape, len(right.codes)
    wide, deep = native.padded(columns, depth)
    operands = _laid_out(left, (rows, deep)), _laid_out(right, (wide, deep)).t()
    if dtype == torch.float64 or not left.scheme.fuses_scales(dtype == torch.bfloat16):
        one = left.scales.new_ones(())
        result = torch._scaled_mm(*operands, one, one, out_dtype=torch.float32)[:, :columns]
        return result.mul_(left.scales).mul_(right.scales.t()).to(dtype).contiguous()
    scales = left.scales, right.scales
    if left.scheme.by_rows:
        padded = right.scales.new_ones(1, wide)
        padded[:, :columns] = right.scales.t()
        scales = left.scales, padded
    return torch._scaled_mm(*operands, *scales, out_dtype=dtype)[:, :columns].contiguous()


def _laid_out(operand: Rounded, shape: tuple[int, int]) -> Tensor:
    codes = operand.codes
    if native.suits_scaled_matmul(codes, shape):
        return operand.as_float8()
    padded = codes.new_empty(shape) if codes.shape == shape else codes.new_zeros(shape)
    padded[: len(codes), : codes.shape[1]] = codes
    return operand._replace(codes=padded).as_float8()


def _tiles(left: Tensor, columns: int) -> list[tuple[slice, slice, list[slice]]]:
    shape = len(left), columns, left.shape[1]
    return engine_of(left.device).tiles(shape, torch.get_num_threads())


def _empty_as_it_lies(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    if matrix.stride(0) == 1 and matrix.stride(1) != 1:
        return matrix.new_empty(matrix.shape[::-1], dtype=dtype).t()
    return matrix.new_empty(matrix.shape, dtype=dtype)


@functools.cache
def _tables(scheme: native.Scheme, device: torch.device) -> list[Tensor]:
    tables = scheme.values(), scheme.upper_bounds()
    return [torch.tensor(table, dtype=torch.float32, device=device) for table in tables]
