"""Copies, checksums and packed forms of whole storages.

An accelerator's checksum is the product of a storage's bytes with a secret random matrix, in shapes
that `digest.rs` in the `lowtide-codec` crate decides. Any change to a row escapes with a chance of
2**-64. That is 2**-40 where words are multiplied instead of bytes, and 2**-33 with no product.
"""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch

from lowtide import _native
from lowtide._compat import C

# Unlike `UntypedStorage.data_ptr`, this is never wrapped to count as exposing the storage.
address_of = C.StorageBase.data_ptr

_ALIGNMENT = 64
_LOW_BITS = 0x0101010101010101

# Older releases have no `_int_mm` on MPS, whose `mm` takes 32-bit integers instead. There a change
# to a word's top bit escapes half of the key's columns, so it needs many more of them.
_LACKS_INT_MM = torch.backends.mps.is_built() and not C._dispatch_has_kernel_for_dispatch_key(
    "aten::_int_mm.out", "MPS"
)
FACTOR, _COLUMNS = (torch.int32, 40) if _LACKS_INT_MM else (torch.int8, 8)
# What a product makes of each row.
RESULT_BYTES = 4 * _COLUMNS
# The most that one step of a slow product reads.
_BATCH_BYTES = 2**20

# A key for each of the two products, and one for pages.
_SECRET = os.urandom(3 * _native.WIDEST_ROW * _COLUMNS)
_PAGE_KEY = 2
# The shapes for which a device has said that it has no product.
_unsupported: set[tuple[torch.device, tuple[int, ...]]] = set()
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


def warm_up(device: torch.device) -> None:
    """The first checksum waits for the device, and in older releases cuBLAS keeps a workspace from
    then on. Neither should happen when memory is short."""
    with C._DisableTorchDispatch(), C.DisableTorchFunction():
        multiplies_exactly(device)


@functools.cache
def multiplies_exactly(device: torch.device) -> bool:
    """Whether the device's integer product can be trusted. Some older GPUs have none."""
    # In the shape of a page, and into the middle of a buffer, as for a digest in a page.
    length = 1024 // FACTOR.itemsize
    matrix, key = _keys_on(device)[0, : 32 * length].view(32, length), _key(device, 1, length)
    found = torch.zeros(64, _COLUMNS, dtype=torch.int32, device=device)[32:]
    try:
        product_of(FACTOR)(matrix, key, out=found)
    except RuntimeError as error:
        if "out of memory" in str(error):
            raise
        return False
    columns = [(matrix * column).sum(1, dtype=torch.int32) for column in key.int().unbind(1)]
    return not (found != torch.stack(columns, 1)).any()


def has_usual_checksums(device: torch.device) -> bool:
    """Whether all its checksums so far were made by products, and so equal other devices'."""
    return multiplies_exactly(device) and all(device != other for other, _ in _unsupported)


@functools.cache
def _keys_on(device: torch.device) -> torch.Tensor:
    """The copy waits for the device, so every stream may read the result."""
    with torch.inference_mode(False):
        return torch.frombuffer(bytearray(_SECRET), dtype=FACTOR).view(3, -1).to(device)


def _are_keys_spilled(device: torch.device) -> bool:
    return _native.offload.is_offloaded(address_of(_keys_on(device).untyped_storage()))


def bring_keys_back(device: torch.device) -> None:
    """On a full device they were spilled to the host. Now there is room to make them again."""
    if device.type != "cpu" and _are_keys_spilled(device):
        _keys_on.cache_clear()
        _key.cache_clear()


@functools.lru_cache(maxsize=4096)
def _key(device: torch.device, index: int, length: int) -> torch.Tensor:
    # Column by column, the one layout that every GPU's integer product accepts.
    return _keys_on(device)[index, : _COLUMNS * length].view(_COLUMNS, length).t()


def _over(
    storage: torch.UntypedStorage, start: int, dtype: torch.dtype, *shape: int
) -> torch.Tensor:
    """A vector or a matrix over the bytes of `storage` from `start` on."""
    geometry = (start // dtype.itemsize, shape, (*shape[1:], 1))
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *geometry)


def checksum(
    storage: torch.UntypedStorage, page: torch.Tensor | None = None, start: int = 0
) -> torch.Tensor:
    """A digest that stays on the device. It takes at most two launches, and does not wait.

    It is written to `page`, from its byte `start` on, if there is one.
    """
    device, size = storage.device, storage.nbytes()
    folds, tail, digest_size = _plan(size, RESULT_BYTES, page is not None)
    # In deterministic mode, `torch.empty` would launch a kernel to fill it.
    make = functools.partial(torch.UntypedStorage, device=device)
    digest, source = make(digest_size) if page is None else page.untyped_storage(), storage
    for index, (rows, width) in enumerate(folds):
        target, at = (digest, start) if index == len(folds) - 1 else (make(rows * RESULT_BYTES), 0)
        matrix = _over(source, 0, FACTOR, rows, width // FACTOR.itemsize)
        _fold(matrix, index, _over(target, at, torch.int32, rows, _COLUMNS))
        source = target
    result = _over(digest, start, torch.uint8, digest_size)
    if tail:
        result[-tail:] = _over(storage, size - tail, torch.uint8, tail)
    return result


def join_checksums(storages: list[torch.UntypedStorage]) -> torch.UntypedStorage:
    return torch.cat([checksum(it) for it in storages]).untyped_storage()


def open_page(
    device: torch.device, rows: int, width: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """Its rows, the same bytes as the results of products, and the key that closes it."""
    page = torch.zeros(rows, width // FACTOR.itemsize, dtype=FACTOR, device=device)
    is_spilled = _native.offload.is_offloaded(address_of(page.untyped_storage()))
    key = None if is_spilled else key_for_fold(device, rows, width, _PAGE_KEY)
    return page, page.view(torch.int32), key


def close_page(page: torch.Tensor) -> torch.Tensor:
    """The digest of each row, one after the other."""
    result = torch.UntypedStorage(len(page) * RESULT_BYTES, device=page.device)
    _fold(page, _PAGE_KEY, _over(result, 0, torch.int32, len(page), _COLUMNS))
    return as_bytes(result)


def product_of(factor: torch.dtype) -> Callable[..., Any]:
    return torch.mm if factor is torch.int32 else torch._int_mm


def key_for_fold(
    device: torch.device, rows: int, width: int, index: int = 0
) -> torch.Tensor | None:
    """The key of a fold, if that is one product, and the key may be kept for good."""
    length = width // FACTOR.itemsize
    has_product = multiplies_exactly(device) and (device, (rows, length)) not in _unsupported
    return _key(device, index, length) if has_product and not _are_keys_spilled(device) else None


def _fold(matrix: torch.Tensor, key_index: int, result: torch.Tensor) -> None:
    device = matrix.device
    if multiplies_exactly(device) and (device, matrix.shape) not in _unsupported:
        try:
            product_of(matrix.dtype)(matrix, _key(device, key_index, matrix.size(1)), out=result)
            return
        except RuntimeError as error:
            if "NOT_SUPPORTED" not in str(error):
                raise
            _unsupported.add((device, matrix.shape))
    # Without a product: the sum of 32-bit words times 64-bit keys, a batch of rows at a time.
    words = matrix.view(torch.int32)
    key = _keys_on(device)[key_index].view(torch.int64)[: words.size(1)]
    rows, sums = max(_BATCH_BYTES // words[0].nbytes, 1), result.zero_().view(torch.int64)[:, 0]
    for part, part_sums in zip(words.split(rows), sums.split(rows), strict=True):
        torch.sum(part * key, 1, out=part_sums)


def read_back(digests: list[torch.Tensor]) -> torch.UntypedStorage:
    """The bytes of one device's digests, on the host."""
    parts = [it.view(torch.uint8).view(-1) for it in digests]
    joined = torch.cat(parts) if len(parts) > 1 else parts[0]
    return torch.zeros_like(joined, device="cpu").copy_(joined).untyped_storage()
