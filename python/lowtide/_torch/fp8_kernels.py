"""Quantizes matrices to FP8 and multiplies them, on each engine of the `lowtide-fp8` crate.

Codes are held as `uint8`, which every device has. Every `mm` writes to `out`, so autocast leaves
it alone.
"""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from lowtide._native import fp8 as native

scheme_of = functools.cache(native.Scheme)
# In bytes, for the scaled matmul's scales and bias.
_VECTOR_ALIGNMENT = 16


class Quantized(NamedTuple):
    """A matrix as codes, and a column of float32 scales: one for all rows, or one for each."""

    codes: Tensor
    scales: Tensor
    scheme: native.Scheme

    def part(self, rows: slice, columns: slice) -> "Quantized":
        scales = self.scales if len(self.scales) == 1 else self.scales[rows]
        return Quantized(self.codes[rows, columns], scales, self.scheme)

    def as_float8(self) -> Tensor:
        return self.codes.view(getattr(torch, self.scheme.dtype))


@functools.cache
def engine_of(device: torch.device) -> native.Engine:
    is_nvidia = device.type == "cuda" and torch.version.hip is None and torch.cuda.is_available()
    capability = torch.cuda.get_device_capability(device) if is_nvidia else None
    return native.Engine(device.type, capability)


def quantize(matrix: Tensor, scheme: native.Scheme, weights: Tensor | None = None) -> Quantized:
    """Quantizes `matrix * weights.T`. On the host, a transposed matrix gets transposed codes."""
    matrix = _narrowed(matrix)
    if engine_of(matrix.device).name == "host":
        matrix = matrix if 1 in matrix.stride() else matrix.contiguous()
        codes = _empty_as_it_lies(matrix, torch.uint8)
    else:
        codes = matrix.new_empty(matrix.shape, dtype=torch.uint8)
    scales = matrix.new_empty(count_scales(matrix, scheme), 1, dtype=torch.float32)
    quantized = Quantized(codes, scales, scheme)
    if matrix.numel():
        _encode(matrix, weights, quantized)
    else:
        scales.fill_(1)
    return quantized


class Scaling(NamedTuple):
    """How a matrix is quantized. Its scales do not give its multipliers back exactly."""

    multipliers: Tensor
    scales: Tensor
    scheme: native.Scheme


def scalings_of(matrices: list[Tensor], schemes: list[native.Scheme]) -> list[Scaling]:
    """For matrices that are not empty, with one set of launches for all their scales."""
    parts = _multipliers([_narrowed(it) for it in matrices], schemes)
    # Each gets its own storage, which is aligned as the scaled matmul needs.
    return list(map(Scaling, parts, torch._foreach_reciprocal(parts), schemes))


def quantize_by(matrix: Tensor, scaling: Scaling, is_summed_by_rows: bool = False) -> Quantized:
    """The codes are laid out for a product that sums over their columns, or over their rows."""
    if is_summed_by_rows and engine_of(matrix.device).name == "scaled":
        codes = matrix.new_empty(matrix.shape[::-1], dtype=torch.uint8).t()
    else:
        codes = matrix.new_empty(matrix.shape, dtype=torch.uint8)
    quantized = Quantized(codes, scaling.scales, scaling.scheme)
    _cast(_narrowed(matrix), scaling.multipliers, quantized)
    return quantized


def count_scales(matrix: Tensor, scheme: native.Scheme) -> int:
    return matrix.shape[0] if scheme.by_rows else 1


def _narrowed(matrix: Tensor) -> Tensor:
    return matrix.float() if matrix.dtype == torch.float64 else matrix


def _encode(matrix: Tensor, weights: Tensor | None, into: Quantized) -> None:
    codes, scales, scheme = into
    if engine_of(matrix.device).name == "host":
        native.quantize(matrix, weights, scheme, codes, scales, torch.get_num_threads())
        return
    matrix = matrix if weights is None else matrix * weights.t()
    [multipliers] = _multipliers([matrix], [scheme])
    torch.reciprocal(multipliers, out=scales)
    _cast(matrix, multipliers, into)


def _multipliers(matrices: list[Tensor], schemes: list[native.Scheme]) -> list[Tensor]:
    """What takes each peak to the largest code. Schemes may differ only if none is by rows."""
    scheme = schemes[0]
    counts, dims = [count_scales(it, scheme) for it in matrices], (1,) if scheme.by_rows else (0, 1)
    peaks = matrices[0].new_empty(sum(counts), 1, dtype=torch.float32)
    parts = list(peaks.split_with_sizes(counts)) if len(counts) > 1 else [peaks]
    for matrix, part in zip(matrices, parts, strict=True):
        if engine_of(matrix.device).name == "table":
            # Only CUDA's norm is known to pass a NaN on, and to widen without a copy.
            lowest, highest = matrix.amin(dims, keepdim=True), matrix.amax(dims, keepdim=True)
            part.copy_(torch.maximum(highest, -lowest))
        else:
            torch.linalg.vector_norm(matrix, math.inf, dims, True, dtype=torch.float32, out=part)
    # `largest / peaks` would multiply by a reciprocal, and so round twice.
    if all(it is scheme for it in schemes):
        torch.div(scheme.largest, peaks.clamp_min_(scheme.least_peak), out=peaks)
    else:
        largest, least = _ranges(peaks.device, *schemes)
        torch.div(largest, peaks.clamp_min_(least), out=peaks)
    return parts


@functools.cache
def _ranges(device: torch.device, *schemes: native.Scheme) -> tuple[Tensor, ...]:
    """Their largest codes and least peaks, as columns. Any stream may read them at once."""
    ranges = [[[it.largest] for it in schemes], [[it.least_peak] for it in schemes]]
    with torch.inference_mode(False):
        return torch.tensor(ranges, dtype=torch.float32, device=device).unbind()


def _cast(matrix: Tensor, multipliers: Tensor, into: Quantized) -> None:
    codes, _, scheme = into
    if engine_of(matrix.device).name != "table":
        # Without dimensions, a multiplier would not make the product float32.
        torch.mul(matrix, multipliers, out=into.as_float8())
        return
    for rows, columns, _ in _tiles(matrix, matrix.shape[1]):
        scaled = matrix[rows, columns] * multipliers.expand(len(matrix), 1)[rows]
        bounds = _tables(scheme, matrix.device)[1]
        unsigned = torch.bucketize(scaled.abs().contiguous(), bounds, out_int32=True)
        codes[rows, columns] = unsigned.add_(scaled.signbit(), alpha=0x80)


def dequantize(quantized: Quantized, dtype: torch.dtype) -> Tensor:
    """Each code's value times its scale."""
    values = _empty_as_it_lies(quantized.codes, torch.float32 if dtype == torch.float64 else dtype)
    _decode(quantized, values)
    return values.to(dtype)


def _decode(quantized: Quantized, into: Tensor) -> None:
    (codes, scales, scheme), engine = quantized, engine_of(into.device).name
    if engine == "host":
        native.dequantize(codes, scales, scheme, into, torch.get_num_threads())
    elif engine == "table":
        for rows, columns, _ in _tiles(codes, codes.shape[1]):
            into[rows, columns] = _tables(scheme, into.device)[0][codes[rows, columns].int()]
        into.mul_(scales)
    else:
        into.copy_(quantized.as_float8()).mul_(scales)


def quantize_storage(storage: torch.UntypedStorage, like: Tensor, sizes: tuple[int, ...]) -> object:
    """Its floats, of the dtype of `like`, as the `Blocks` of the `lowtide-fp8` crate."""
    elements, count, width = sizes
    packed = like.new_empty(4 * count + elements, dtype=torch.uint8)
    for values, quantized in _blocks(like.new_empty(0).set_(storage), packed, count, width):
        _encode(values, None, quantized)
    return packed.untyped_storage()


def restore_storage(storage: torch.UntypedStorage, like: Tensor, sizes: tuple[int, ...]) -> object:
    elements, count, width = sizes
    floats, packed = like.new_empty(elements), like.new_empty(0, dtype=torch.uint8).set_(storage)
    for values, quantized in _blocks(floats, packed, count, width):
        _decode(quantized, values)
    return floats.untyped_storage()


def _blocks(
    floats: Tensor, packed: Tensor, count: int, width: int
) -> list[tuple[Tensor, Quantized]]:
    """The whole blocks as one matrix, and a last short one as another."""
    scales, codes = packed[: 4 * count].view(torch.float32)[:, None], packed[4 * count :]
    whole, rest = divmod(len(floats), width)

    def part(first: int, rows: int, columns: int) -> tuple[Tensor, Quantized]:
        cut = [it[first * width :][: rows * columns].view(rows, columns) for it in (floats, codes)]
        return cut[0], Quantized(cut[1], scales[first : first + rows], scheme_of("rowwise", False))

    return [part(*it) for it in ((0, whole, width), (whole, 1, rest)) if it[1] * it[2]]


def multiply(
    left: Quantized, right: Quantized, dtype: torch.dtype, bias: Tensor | None = None
) -> Tensor:
    """`left @ right.T + bias`, as a new contiguous matrix."""
    if left.codes.numel() * right.codes.numel() == 0:
        result = left.codes.new_zeros(len(left.codes), len(right.codes), dtype=dtype)
    elif engine_of(left.codes.device).name != "scaled":
        result = _tiled_matmul(left, right, dtype)
    elif dtype.itemsize == 2 and _fuses_scales(left.scheme, dtype):
        # Only then does the kernel take a bias.
        return _scaled_matmul(left, right, dtype, bias)
    else:
        result = _scaled_matmul(left, right, dtype, None)
    return result if bias is None else result.add_(bias)


def _tiled_matmul(left: Quantized, right: Quantized, dtype: torch.dtype) -> Tensor:
    rows, columns = len(left.codes), len(right.codes)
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


def _add_product(total: Tensor, left: Quantized, right: Quantized, is_first: bool) -> None:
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


def _fuses_scales(scheme: native.Scheme, dtype: torch.dtype) -> bool:
    return dtype != torch.float64 and scheme.fuses_scales(dtype == torch.bfloat16)


def _scaled_matmul(
    left: Quantized, right: Quantized, dtype: torch.dtype, bias: Tensor | None
) -> Tensor:
    (rows, depth), columns = left.codes.shape, len(right.codes)
    wide, deep = native.padded(columns, depth)
    first, second = _laid_out([left, right], [(rows, deep), (wide, deep)])
    operands = first, second.t()
    if not _fuses_scales(left.scheme, dtype):
        one = left.scales.new_ones(())
        result = torch._scaled_mm(*operands, one, one, out_dtype=torch.float32)[:, :columns]
        return result.mul_(left.scales).mul_(right.scales.t()).to(dtype).contiguous()
    scales = left.scales, right.scales
    if left.scheme.by_rows:
        scales = left.scales, _for_columns(right.scales[:, 0], wide, torch.float32)[None]
    bias = None if bias is None else _for_columns(bias, wide, dtype)
    return torch._scaled_mm(*operands, *scales, bias, out_dtype=dtype)[:, :columns].contiguous()


def _for_columns(values: Tensor, wide: int, dtype: torch.dtype) -> Tensor:
    """A value for each column of a padded product, dense and aligned."""
    is_aligned = values.storage_offset() * dtype.itemsize % _VECTOR_ALIGNMENT == 0
    if is_aligned and (values.shape, values.stride(), values.dtype) == ((wide,), (1,), dtype):
        return values
    # The rest stays unwritten, since its columns are cut off.
    padded = values.new_empty(wide, dtype=dtype)
    padded[: len(values)] = values
    return padded


def _laid_out(operands: list[Quantized], shapes: list[tuple[int, int]]) -> list[Tensor]:
    codes = [it.codes for it in operands]
    suits = list(map(native.suits_scaled_matmul, codes, shapes))
    if not any(suits) and [it.shape for it in codes] == shapes:
        # A weight's gradient needs both transposed, and one launch copies the two.
        codes = list(torch.cat(codes).split_with_sizes([rows for rows, _ in shapes]))
    else:
        codes = [
            it if ok else _padded(it, to) for it, ok, to in zip(codes, suits, shapes, strict=True)
        ]
    return [it._replace(codes=new).as_float8() for it, new in zip(operands, codes, strict=True)]


def _padded(codes: Tensor, shape: tuple[int, int]) -> Tensor:
    padded = codes.new_empty(shape) if codes.shape == shape else codes.new_zeros(shape)
    padded[: len(codes), : codes.shape[1]] = codes
    return padded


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
