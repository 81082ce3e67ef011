"""Counts CPU storages that the allocator hook has not seen: older ones, NumPy's, mapped files."""

import gc
import weakref

import torch

from lowtide import _native
from lowtide._torch import C, storages


def count(storage: torch.UntypedStorage) -> None:
    """Counts `storage` until it is freed, unless it is counted already."""
    if storage.device.type == "cpu":
        address = storages.address_of(storage)
        if address and _native.adopt(address, storage.nbytes()):
            weakref.finalize(storage, _native.disown, address).atexit = False


def take() -> None:
    """Counts every tensor that Python can reach, and its gradient."""
    # `isinstance` would wake lazy proxies by asking for their `__class__`.
    tensors = [it for it in gc.get_objects() if issubclass(type(it), torch.Tensor)]
    with C.DisableTorchFunction():
        tensors += [it.grad for it in tensors if it.is_leaf and it.grad is not None]
        for tensor in tensors:
            # Wrapper subclasses have no bytes of their own, and their parts are found separately.
            if not C._dispatch_keys(tensor).has(C.DispatchKey.Python) and C._has_storage(tensor):
                try:
                    count(tensor.untyped_storage())
                except RuntimeError:  # Functional and batched wrappers refuse.
                    continue
