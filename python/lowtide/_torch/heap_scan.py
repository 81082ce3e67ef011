"""Counts CPU storages that the allocator hook has not seen: older ones, NumPy's, mapped files."""

import gc
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from lowtide import _native
from lowtide._compat import C, interrupts
from lowtide._torch import storages


def count(storage: torch.UntypedStorage) -> None:
    """Counts `storage` until it is freed, unless it is counted already."""
    if storage.device.type == "cpu":
        address = storages.address_of(storage)
        if address and _native.adopt(address, storage.nbytes()):
            interrupts.finalize(storage, _native.disown, address).atexit = False


def reachable(*classes: type) -> list[list[Any]]:
    """For each class, the instances that Python can reach."""
    # `isinstance` would wake lazy proxies by asking for their `__class__`.
    objects = gc.get_objects()
    is_wanted = map(issubclass, map(type, objects), itertools.repeat(classes))
    found = list(itertools.compress(objects, is_wanted))
    return [[it for it in found if issubclass(type(it), kind)] for kind in classes]


def plain_parts(tensor: Any) -> Iterator[torch.Tensor]:
    """The tensors with ordinary storages that make up `tensor`, if it is one."""
    if not isinstance(tensor, torch.Tensor):
        return
    keys = C._dispatch_keys(tensor)
    if keys.has(C.DispatchKey.Python):
        for value in list(vars(tensor).values()):
            # A wrapper subclass has no bytes of its own, and wraps no more than a few layers.
            if isinstance(value, torch.Tensor) and type(value) is not type(tensor):
                yield from plain_parts(value)
    elif C._has_storage(tensor):
        try:
            storages.address_of(tensor.untyped_storage())
        except RuntimeError:  # Functional and batched wrappers refuse.
            return
        yield tensor


def is_leaf(tensor: torch.Tensor) -> bool:
    try:
        return tensor.is_leaf
    except RuntimeError:  # Some views refuse to say, once their base has been written.
        return False


def all_storages() -> list[torch.UntypedStorage]:
    """Those of every tensor that Python can reach, and of its gradient."""
    [tensors] = reachable(torch.Tensor)
    with C.DisableTorchFunction():
        tensors += [it.grad for it in tensors if is_leaf(it) and it.grad is not None]
        return [part.untyped_storage() for tensor in tensors for part in plain_parts(tensor)]


def count_all() -> None:
    """Counts every CPU tensor that Python can reach, and its gradient."""
    for storage in all_storages():
        count(storage)
