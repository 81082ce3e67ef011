"""Finds the weights, gradients and optimizer state whose memory can change unnoticed.

A storage has to stay if somebody may have its address. NumPy marks it as not resizable. A DLPack
consumer or another thread's op holds a tensor of it, which shows in the reference counts.
"""

import collections
import contextlib
import sys
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn, optim

from lowtide._compat import C
from lowtide._torch import census, heap_scan

Storages = list[torch.UntypedStorage]
# The saved tensors that Python can reach only because `find_saved` has looked at them.
_surfaced: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()


def find(
    device: torch.device, leaves: list[torch.Tensor] | None
) -> tuple[list[Storages], bool, bool]:
    """Those of state, of gradients and of weights, or only the gradients of `leaves`. Then whether
    FSDP manages the model, and whether a CUDA graph exists; with either, nothing may move."""
    if leaves is not None:
        found = [finished_gradient(it, ()) for it in leaves]
        return [[], [it[1] for it in found if it and it[1].device == device], []], False, False
    tensors, modules, optimizers, graphs = heap_scan.reachable(
        torch.Tensor, nn.Module, optim.Optimizer, torch.cuda.CUDAGraph
    )
    is_sharded, has_graph = _is_sharded(modules), device.type == "cuda" and bool(graphs)
    if is_sharded or has_graph:
        return [[], [], []], is_sharded, has_graph
    trained = [
        it for one in filter(census.is_ordinary, optimizers) for it in census.weights_of(one)
    ]
    # In the order of the modules, which is about that of their use.
    weights = [it for one in modules for it in vars(one).get("_parameters", {}).values()]
    weights = [it for it in (*weights, *trained) if isinstance(it, torch.Tensor)]
    gradients = [it.grad for it in weights if heap_scan.is_leaf(it)]
    state = [it for one in filter(census.is_ordinary, optimizers) for it in census.state_of(one)]
    free = _unclaimed([*tensors, *weights, *gradients], set(map(id, gradients)), device)
    return [_take(it, free) for it in (state, gradients, weights)], False, False


def live_nodes() -> list[Any]:
    """The autograd nodes of the tensors that Python can reach."""
    [tensors] = heap_scan.reachable(torch.Tensor)
    nodes = []
    for tensor in tensors:
        with contextlib.suppress(RuntimeError):  # As in `heap_scan.is_leaf`.
            nodes.append(tensor.grad_fn)
    return [it for it in nodes if it is not None]


def find_saved(device: torch.device, nodes: list[Any]) -> Storages:
    """The activations that `nodes` hold, oldest first, since backward reads those last."""
    [tensors] = heap_scan.reachable(torch.Tensor)
    # Weights, buffers and the batch outlive the step.
    leaves = (it for it in tensors if id(it) not in _surfaced and heap_scan.is_leaf(it))
    lasting = {it.untyped_storage()._cdata for one in leaves for it in heap_scan.plain_parts(one)}
    saved = [it for node in sorted(nodes, key=lambda it: it._sequence_nr()) for it in _saved(node)]
    bases = [it._base for it in saved if it._base is not None]
    free = _unclaimed([*tensors, *saved, *bases], map(id, saved), device)
    known = set(map(id, tensors))
    _surfaced.update({id(it): it for it in (*saved, *bases) if id(it) not in known})
    return _take(saved, free - lasting)


def _saved(node: Any) -> Iterator[torch.Tensor]:
    for name in dir(type(node)):
        # A node that has run has let go of them, and may say so by raising.
        with contextlib.suppress(RuntimeError):
            slots = getattr(node, name) if name.startswith("_raw_saved_") else ()
            for slot in slots if isinstance(slots, tuple) else (slots,):
                if isinstance(tensor := getattr(slot, "data", None), torch.Tensor):
                    yield tensor


def _is_sharded(modules: list[nn.Module]) -> bool:
    fsdp: Any = sys.modules.get("torch.distributed.fsdp")
    kinds = (fsdp.FSDPModule, fsdp.FullyShardedDataParallel) if fsdp else ()
    return any(issubclass(type(it), kinds) for it in modules)


def _unclaimed(tensors: list[Any], held: Iterable[int], device: torch.device) -> set[int]:
    """The storages that only Python's own tensors refer to. Autograd has `held` some of them."""
    parts = {
        id(it): it for one in tensors for it in heap_scan.plain_parts(one) if it.device == device
    }
    # A view holds its base.
    holders = collections.Counter(id(it._base) for it in parts.values())
    holders.update(held)
    users: dict[int, list[torch.Tensor]] = collections.defaultdict(list)
    for tensor in parts.values():
        users[tensor.untyped_storage()._cdata].append(tensor)

    def is_explained(tensor: torch.Tensor) -> bool:
        # Autograd and DDP hold a trained weight, and DLPack refuses one.
        is_trained = heap_scan.is_leaf(tensor) and tensor.requires_grad
        return is_trained or tensor._use_count() <= 1 + 2 * holders[id(tensor)]

    # One reference is that of the storage's Python object.
    return {
        key
        for key, own in users.items()
        if C._storage_Use_Count(key) == 1 + len(own)
        and all(map(is_explained, own))
        and (_is_ordinary(own[0].untyped_storage()) or _is_loaded(own))
    }


def _is_ordinary(storage: torch.UntypedStorage) -> bool:
    return storage.resizable() and (storage.device.type != "cpu" or not storage.is_shared())


def _is_loaded(tensors: list[torch.Tensor]) -> bool:
    """Weights from a file are not resizable either. But an array holds a tensor of its own."""
    first = tensors[0]
    is_alone = sum(it._base is None for it in tensors) == 1
    return (
        first.is_cpu
        and is_alone
        and not first.untyped_storage().resizable()
        and not first.is_shared()
    )


def _take(tensors: Iterable[Any], free: set[int]) -> Storages:
    taken = []
    for storage in (it.untyped_storage() for one in tensors for it in heap_scan.plain_parts(one)):
        if storage._cdata in free:
            free.remove(storage._cdata)
            taken.append(storage)
    return taken


def finished_gradient(
    leaf: torch.Tensor, given: tuple[Any, ...]
) -> tuple[torch.Tensor, torch.UntypedStorage] | None:
    """The leaf's gradient, if it has its storage to itself, but for what its node was `given`."""
    gradient = leaf.grad
    if type(gradient) is not torch.Tensor or not C._has_storage(gradient):
        return None
    storage = gradient.untyped_storage()
    aliases = [it for one in given for it in heap_scan.plain_parts(one)]
    aliases += [it._base for it in aliases if it._base is not None]
    count = 2 + sum(it.untyped_storage() is storage and it is not gradient for it in aliases)
    is_alone = C._storage_Use_Count(storage._cdata) <= count and gradient._use_count() <= 2
    return (gradient, storage) if is_alone and _is_ordinary(storage) else None
