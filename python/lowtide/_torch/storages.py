"""Copies, checksums and packed forms of whole storages.

An accelerator's checksum is the product of a storage's bytes with a secret random matrix, in shapes
that `digest.rs` in the `lowtide-codec` crate decides. Any change to a row escapes with a chance of
2**-64, or of 2**-40 where words are multiplied instead of bytes.
"""

import bisect
import functools
import itertools
import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F

from lowtide import _native
from lowtide._torch import C

Pair = tuple[torch.Tensor, torch.Tensor]

# Unlike `UntypedStorage.data_ptr`, this is never wrapped to count as exposing the storage.
address_of = C.StorageBase.data_ptr

_ALIGNMENT = 64
_LOW_BITS = 0x0101010101010101

# Older releases have no `_int_mm` on MPS, whose `mm` takes 32-bit integers instead. There a change
# to a word's top bit escapes half of the key's columns, so it needs many more of them.
_LACKS_INT_MM = torch.backends.mps.is_built() and not C._dispatch_has_kernel_for_dispatch_key(
    "aten::_int_mm.out", "MPS"
)
_FACTOR, _COLUMNS = (torch.int32, 40) if _LACKS_INT_MM else (torch.int8, 8)
# What a product makes of each row.
RESULT_BYTES = 4 * _COLUMNS
# The most that one step of a slow product, or of a comparison, reads.
_BATCH_BYTES = 256 * 2**10

# A key for each of the two products.
_SECRET = os.urandom(2 * _native.WIDEST_ROW * _COLUMNS)
# The shapes of which a device has no product of bytes. Some older GPUs have none at all.
_unsupported: set[tuple[torch.device, torch.Size]] = set()
_plan = functools.lru_cache(maxsize=4096)(_native.digest_plan)


def as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def copy(storage: torch.UntypedStorage) -> Any:
    """A copy at the same address modulo 64: vectorised kernels round differently otherwise."""
    size = storage.nbytes()
    skew = address_of(storage) % _ALIGNMENT if storage.device.type == "cpu" else 0
    padded = torch.empty(skew + size, dtype=torch.uint8, device=storage.device)
    (padded[skew:] if skew else padded).copy_(as_bytes(storage))
    return padded.untyped_storage()[skew:] if skew else padded.untyped_storage()


def pack_booleans(storage: torch.UntypedStorage) -> Any:
    """Gives each eighth of `storage`, whose bytes are 0 or 1, one bit of every byte."""
    first, *others = as_bytes(storage).view(torch.int64).view(8, -1)
    # One at a time: this runs when memory is short, so it may take no more than its result.
    bits = first.clone()
    for shift, eighth in enumerate(others, 1):
        bits.add_(eighth, alpha=1 << shift)
    return bits.untyped_storage()


def unpack_booleans(storage: torch.UntypedStorage) -> Any:
    shifts = torch.arange(8, device=storage.device)[:, None]
    return (as_bytes(storage).view(torch.int64) >> shifts).bitwise_and_(_LOW_BITS).untyped_storage()


@functools.cache
def warm_up(device: torch.device) -> None:
    """The first checksum waits for its keys, and in older releases cuBLAS keeps a workspace from
    then on. Neither should happen when memory is short."""
    with C._DisableTorchDispatch(), C.DisableTorchFunction():
        checksum(torch.zeros(2**14, dtype=torch.uint8, device=device).untyped_storage())


@functools.cache
def _keys_on(device: torch.device) -> torch.Tensor:
    """The copy waits for the device, so every stream may read the result."""
    with torch.inference_mode(False):
        return torch.frombuffer(bytearray(_SECRET), dtype=_FACTOR).view(2, -1).to(device)


@functools.lru_cache(maxsize=4096)
def _key(device: torch.device, index: int, length: int) -> torch.Tensor:
    # Column by column, the one layout that every GPU's integer product accepts.
    return _keys_on(device)[index, : _COLUMNS * length].view(_COLUMNS, length).t()


def _over(storage: torch.UntypedStorage, dtype: torch.dtype, *shape: int) -> torch.Tensor:
    """A vector or a matrix over the first bytes of `storage`."""
    strides = (*shape[1:], 1)
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, 0, shape, strides)


def checksum(storage: torch.UntypedStorage) -> torch.Tensor:
    """A digest that stays on the device. It takes at most two launches, and does not wait."""
    device, size = storage.device, storage.nbytes()
    folds, tail, digest_size = _plan(size, RESULT_BYTES)
    # In deterministic mode, `torch.empty` would launch a kernel to fill it.
    digest, source = torch.UntypedStorage(digest_size, device=device), storage
    for index, (rows, width) in enumerate(folds):
        is_last = index == len(folds) - 1
        target = digest if is_last else torch.UntypedStorage(rows * RESULT_BYTES, device=device)
        length = width // _FACTOR.itemsize
        matrix = _over(source, _FACTOR, rows, length)
        _multiply(matrix, _key(device, index, length), _over(target, torch.int32, rows, _COLUMNS))
        source = target
    result = _over(digest, torch.uint8, digest_size)
    if tail:
        result[-tail:] = _over(storage, torch.uint8, size)[-tail:]
    return result


def _multiply(matrix: torch.Tensor, key: torch.Tensor, result: torch.Tensor) -> None:
    if matrix.dtype is torch.int32:
        torch.mm(matrix, key, out=result)
        return
    if (matrix.device, matrix.shape) not in _unsupported:
        try:
            torch._int_mm(matrix, key, out=result)
            return
        except RuntimeError as error:
            if "out of memory" in str(error):
                raise
            _unsupported.add((matrix.device, matrix.shape))
    # The same numbers, a few rows at a time. cuBLAS would borrow a large workspace for them.
    rows = max(_BATCH_BYTES // key.numel(), 1)
    for part, sums in zip(matrix.split(rows), result.split(rows), strict=True):
        torch.sum(part[:, :, None].int() * key, 1, dtype=torch.int32, out=sums)


def first_mismatch(pairs: list[Pair]) -> int | None:
    """The first pair of checksums that differ, found with one read from the device."""
    batches = list(_batches(pairs))
    verdicts = []
    for batch in batches:
        found, expected = (torch.cat(side) for side in zip(*batch, strict=True))
        # The padding gives empty storages something to reduce.
        differs, where = F.pad((found != expected).view(torch.uint8), (0, 1)).max(0)
        verdicts.append(torch.stack([differs.long(), where]).to(pairs[0][0].device))
    first = 0
    for batch, (differs, where) in zip(batches, torch.stack(verdicts).tolist(), strict=True):
        if differs:
            ends = list(itertools.accumulate(found.nbytes for found, _ in batch))
            return first + bisect.bisect_right(ends, where)
        first += len(batch)
    return None


def _batches(pairs: list[Pair]) -> Iterator[list[Pair]]:
    """Runs of pairs on one device, so small that joining them takes little memory."""
    batch: list[Pair] = []
    size = 0
    for pair in pairs:
        if batch and (size > _BATCH_BYTES or pair[0].device != batch[0][0].device):
            yield batch
            batch, size = [], 0
        batch.append(pair)
        size += pair[0].nbytes
    yield batch
