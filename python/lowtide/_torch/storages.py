"""Copies, checksums and packed forms of whole storages."""

from typing import Any

import torch

from lowtide._torch import C

# Unlike `UntypedStorage.data_ptr`, this is never wrapped to count as exposing the storage.
address_of = C.StorageBase.data_ptr

_ALIGNMENT = 64
_ROW_WORDS = 512
_LOW_BITS = 0x0101010101010101
# An odd number with well-mixed bits: 2**64 over the golden ratio, as a signed integer.
_MIX = -0x61C8864680B583EB


def _as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def copy(storage: torch.UntypedStorage) -> Any:
    """A copy at the same address modulo 64: vectorised kernels round differently otherwise."""
    size = storage.nbytes()
    skew = address_of(storage) % _ALIGNMENT if storage.device.type == "cpu" else 0
    padded = torch.empty(skew + size, dtype=torch.uint8, device=storage.device)
    (padded[skew:] if skew else padded).copy_(_as_bytes(storage))
    return padded.untyped_storage()[skew:] if skew else padded.untyped_storage()


def checksum(storage: torch.UntypedStorage) -> torch.Tensor:
    """A digest that stays on the device, so that taking it does not wait.

    It reads the storage once, sums each 4 KiB row of 64-bit words, and weighs the rows by their
    positions. It cannot see words swapped within one row.
    """
    data = _as_bytes(storage)
    whole = len(data) - len(data) % (8 * _ROW_WORDS)
    rows = data[:whole].view(torch.int64).view(-1, _ROW_WORDS).sum(1)
    if whole < len(data):
        rows = torch.cat([rows, data[whole:]])
    weights = torch.arange(1, 2 * len(rows) + 1, 2, device=data.device)
    # The shift lets high bits, where floats keep their signs, reach the low ones.
    return rows.mul_(_MIX).bitwise_xor_(rows >> 32).mul_(weights).sum()


def pack_booleans(storage: torch.UntypedStorage) -> Any:
    """Gives each eighth of `storage`, whose bytes are 0 or 1, one bit of every byte."""
    first, *others = _as_bytes(storage).view(torch.int64).view(8, -1)
    # One at a time: this runs when memory is short, so it may take no more than its result.
    bits = first.clone()
    for shift, eighth in enumerate(others, 1):
        bits.add_(eighth, alpha=1 << shift)
    return bits.untyped_storage()


def unpack_booleans(storage: torch.UntypedStorage) -> Any:
    shifts = torch.arange(8, device=storage.device)[:, None]
    return (
        (_as_bytes(storage).view(torch.int64) >> shifts).bitwise_and_(_LOW_BITS).untyped_storage()
    )


def first_mismatch(pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> int | None:
    """The first pair of checksums that differ, found with one read from the device."""
    device = pairs[0][0].device
    found, expected = (
        torch.stack([it.to(device) for it in side]) for side in zip(*pairs, strict=True)
    )
    differs = (found != expected).tolist()
    return differs.index(True) if True in differs else None
