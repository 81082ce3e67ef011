"""Finds where PyTorch keeps what the recorder reads of every tensor.

Asking through Python takes a dozen calls for each tensor. The fields are those of `Header` in the
`lowtide-py` crate. Where they are not found just so, the recorder asks after all.
"""

import ctypes
import sys

import torch

from lowtide._compat import C, may_hook

_WORD = 8
# They follow a few pointers. A `TensorImpl` is about twice this long.
_STARTS = range(0, 12 * _WORD, _WORD)
_DEVICE_TYPES = {"cpu": 0, "meta": 14}


def offset() -> int | None:
    """The bytes from the start of a `TensorImpl` to its header."""
    if not may_hook() or sys.byteorder != "little" or sys.maxsize < 2**32:
        return None
    probes = [
        torch.empty(4096, dtype=dtype, device=device).as_strided(sizes, strides, 17)
        for dtype, device, sizes, strides in (
            (torch.float32, "cpu", (2, 3, 4, 5, 6), (700, 200, 40, 7, 1)),
            (torch.float64, "cpu", (7, 9), (1, 11)),
            (torch.float32, "meta", (3,), (2,)),
        )
    ]
    # A tensor's Python object begins with a pointer to its `TensorImpl`.
    if any(_read(id(probe) + 2 * _WORD) != probe._cdata for probe in probes):
        return None
    for start in _STARTS:
        if all(_has_geometry(probe, start) and _has_kind(probe, start) for probe in probes):
            single, double, meta = (_word(probe, start, 13) & 0xFFFF for probe in probes)
            return start if single == meta != double else None
    return None


def internals() -> int | None:
    """Where a `StorageImpl` points to its Python object, if all is as `internals.rs` has it."""
    tensor = torch.zeros(777, dtype=torch.uint8, device="cpu")
    storage = tensor.untyped_storage()
    is_as_expected = (
        # Its compiler has another table of virtual functions.
        sys.platform != "win32"
        and _read(id(storage) + 2 * _WORD) == _word(tensor, 0, 2) == storage._cdata
        and _read(storage._cdata + 6 * _WORD) == 777
        and _has_counter(tensor)
    )
    places = range(7 * _WORD, 12 * _WORD, _WORD) if is_as_expected else ()
    return next((it for it in places if _read(storage._cdata + it) == id(storage)), None)


def _has_counter(tensor: torch.Tensor) -> bool:
    """It follows the pointer only once two tensors that share a counter have the same."""
    with torch.inference_mode():
        without = tensor.clone()
    counter, twin = _word(tensor, 0, 5), tensor.add_(1).add_(1).add_(1).detach()
    return (
        _word(without, 0, 5) == 0 != counter == _word(twin, 0, 5)
        and _read(counter + _WORD) == 2 | 1 << 32
        and _read(counter + 2 * _WORD) & 0xFFFFFFFF == tensor._version == 3
    )


def _read(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value


def _word(tensor: torch.Tensor, start: int, index: int) -> int:
    return _read(tensor._cdata + start + index * _WORD)


def _has_geometry(tensor: torch.Tensor, start: int) -> bool:
    """It stops at the first difference, and so never reads far beyond `start` by mistake."""
    expected = [(0, tensor.dim()), *enumerate(tensor.shape, 1), *enumerate(tensor.stride(), 6)]
    expected += [(11, int(tensor.storage_offset())), (12, tensor.numel())]
    return all(_word(tensor, start, index) == value for index, value in expected)


def _has_kind(tensor: torch.Tensor, start: int) -> bool:
    no_index = 0xFF
    device = _DEVICE_TYPES[tensor.device.type] | no_index << 8
    keys: int = C._dispatch_keys(tensor).raw_repr()
    return _word(tensor, start, 13) >> 16 & 0xFFFF == device and _word(tensor, start, 14) == keys
