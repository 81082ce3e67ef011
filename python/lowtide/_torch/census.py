"""Counts a device's weights, gradients and optimizer state, for an error or a printed report."""

import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn, optim

from lowtide import _native
from lowtide._torch import heap_scan, segments, storages

is_offloaded = _native.offload.is_offloaded


@dataclass
class Optimizer:
    """The `lowtide-text` crate explains these fields, and those of `Census`."""

    name: str
    elements: int
    largest: int
    missing_state: int
    may_fuse: bool
    may_loop: bool


@dataclass
class Census:
    weights: int
    trained: int
    fp8_saving: int
    gradients: int
    state: int
    vocabularies: list[int]
    optimizer: Optimizer | None
    may_expand: bool


class Counter:
    """Adds up the storages of one device, each of them once."""

    def __init__(self, device: torch.device, counts_offloaded: bool = False) -> None:
        self._device, self._counts_offloaded = device, counts_offloaded
        self._seen: set[int] = set()

    def add(self, values: Iterable[Any]) -> int:
        """The bytes of the tensors among `values`, or in their lists, that it has not met."""
        total = 0
        for value in values:
            for item in value if type(value) in (list, tuple) else (value,):
                for part in heap_scan.plain_parts(item):
                    storage = part.untyped_storage()
                    address = storages.address_of(storage)
                    is_here = self._counts_offloaded or not is_offloaded(address)
                    if is_here and part.device == self._device and address not in self._seen:
                        self._seen.add(address)
                        total += storage.nbytes()
        return total


def copies_per_weight(optimizer: optim.Optimizer, group: dict[str, Any]) -> int:
    """How much state it keeps: a lower bound, which is 0 if it is not PyTorch's own."""
    # Exact types only: a subclass may keep its state elsewhere, or in fewer bits.
    kind = type(optimizer)
    if kind in (optim.Adam, optim.AdamW):
        return 2 + bool(group["amsgrad"])
    if kind in (optim.Adadelta, optim.Adamax, optim.NAdam, optim.RAdam, optim.Rprop):
        return 2
    if kind is optim.RMSprop:
        return 1 + bool(group["momentum"]) + bool(group["centered"])
    return int(kind is optim.SGD and bool(group["momentum"]))


def weights_of(optimizer: optim.Optimizer) -> list[torch.Tensor]:
    return [it for group in optimizer.param_groups for it in group["params"] if it.requires_grad]


def state_of(optimizer: optim.Optimizer) -> list[Any]:
    entries = list(optimizer.state.values()) if isinstance(optimizer.state, Mapping) else []
    return [it for entry in entries if isinstance(entry, dict) for it in entry.values()]


def is_ordinary(optimizer: optim.Optimizer) -> bool:
    """A trainer's wrapper has no groups of its own, and a subclass may keep anything in them."""
    groups = vars(optimizer).get("param_groups")
    if not isinstance(groups, list) or "state" not in vars(optimizer):
        return False
    lists = [it.get("params") if isinstance(it, dict) else None for it in groups]
    return all(isinstance(it, list) and len(_tensors(it)) == len(it) for it in lists)


def _tensors(values: Iterable[Any]) -> list[torch.Tensor]:
    return [it for it in values if issubclass(type(it), torch.Tensor)]


def _is_frozen_and_dense(weight: Any) -> bool:
    is_dense = type(weight) is nn.Parameter and weight.layout == torch.strided
    return is_dense and not weight.requires_grad


def take(name: str, running: optim.Optimizer | None) -> Census:
    """`running` is the optimizer whose step has failed."""
    device = torch.device(name)
    weights, modules, found = heap_scan.reachable(nn.Parameter, nn.Module, optim.Optimizer)
    optimizers = [it for it in found if is_ordinary(it)]
    optimizers += [running] if running is not None and running not in optimizers else []
    optimized = [weight for it in optimizers for weight in weights_of(it)]
    weights += optimized
    weights += [it for module in modules for it in vars(module).get("_buffers", {}).values()]
    weights = _tensors(weights)
    trained = optimized or [it for it in weights if it.requires_grad]
    main = running or max(
        optimizers, key=lambda it: Counter(device).add(weights_of(it)), default=None
    )
    linear = [
        vars(it).get("_parameters", {}).get("weight") for it in modules if type(it) is nn.Linear
    ]
    frozen = [it for it in linear if _is_frozen_and_dense(it) and it.device == device]
    tables = (vars(it).get("num_embeddings") for it in modules)
    counter = Counter(device)
    return Census(
        weights=counter.add(weights),
        trained=Counter(device).add(trained),
        fp8_saving=sum(it.nbytes - it.numel() for it in frozen),
        gradients=counter.add(it.grad for it in weights if heap_scan.is_leaf(it)),
        state=sum(counter.add(state_of(it)) for it in optimizers),
        vocabularies=[it for it in tables if type(it) is int and it > 0],
        optimizer=main and _describe(main, device, is_running=main is running),
        may_expand=_may_expand(device),
    )


def _describe(optimizer: optim.Optimizer, device: torch.device, is_running: bool) -> Optimizer:
    def count(values: Iterable[Any]) -> int:
        return Counter(device, counts_offloaded=True).add(values)

    def size(weight: torch.Tensor) -> int:
        is_updated = weight.grad is not None if is_running else weight.requires_grad
        return min(count([weight]), weight.numel() * weight.itemsize) * is_updated

    groups = [(it, [size(weight) for weight in it["params"]]) for it in optimizer.param_groups]
    whole = sum(copies_per_weight(optimizer, group) * sum(sizes) for group, sizes in groups)
    unfused = [group for group, _ in groups if not group.get("fused")]
    # Adafactor's default is to loop on every device.
    is_batched = device.type == "cuda" and not isinstance(optimizer, optim.Adafactor)
    batched = [it["foreach"] for it in unfused if "foreach" in it]
    return Optimizer(
        name=type(optimizer).__name__,
        elements=sum(count([it]) // it.itemsize for it in weights_of(optimizer)),
        largest=max((it for _, sizes in groups for it in sizes), default=0),
        missing_state=max(whole - count(state_of(optimizer)), 0),
        may_fuse=bool(unfused) and type(optimizer) in _fusable(device),
        may_loop=any(is_batched if it is None else it for it in batched),
    )


def _fusable(device: torch.device) -> tuple[type, ...]:
    # Not every supported PyTorch fuses Adagrad on an accelerator.
    return (optim.Adam, optim.AdamW, optim.SGD, *((optim.Adagrad,) if device.type == "cpu" else ()))


def _may_expand(device: torch.device) -> bool:
    if device.type != "cuda" or sys.platform != "linux":
        return False
    return torch.cuda.get_allocator_backend() == "native" and not segments.are_expandable()
