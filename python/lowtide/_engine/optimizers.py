"""Keeps each optimizer step inside the limit of the thread's latest budget."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import optim

from lowtide import _native
from lowtide._compat import C, interrupts, patches, table
from lowtide._engine import backward, failures
from lowtide._torch import census, devices, heap_scan, modes, storages

Lists = list[list[torch.Tensor | None]]


class _Thread(threading.local):
    def __init__(self) -> None:
        # Undoes what the running optimizer step has set up.
        self.update = contextlib.ExitStack()
        self.list_bytes: int | None = None


_thread = _Thread()


def settling(hooks: Any) -> patches.WithHook:
    """An optimizer in a gradient hook must not apply what a wrong replay has made."""
    return patches.WithHook(hooks, lambda *_: backward.settle_checksums())


def announcing(hooks: Any) -> patches.WithHook:
    return patches.WithHook(hooks, _before_step)


def ending(leave: Callable[..., Any]) -> Callable[..., Any]:
    """Every optimizer steps inside a `record_function`, whose exit comes whatever happens."""

    @functools.wraps(leave)
    def __exit__(self: Any, *exception: Any) -> Any:
        if self.name.startswith("Optimizer.step#"):
            _end()
        return leave(self, *exception)

    return __exit__


def _before_step(optimizer: optim.Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
    if torch.compiler.is_compiling() or C._current_graph_task_id() != -1:
        return None
    closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
    if not callable(closure):
        _begin(optimizer)
        return None
    if not _is_pytorchs(optimizer):
        return None

    # Its forward and backward are no part of the update, and only then are there gradients.
    def run_closure() -> Any:
        _end()
        loss = closure()
        _begin(optimizer)
        return loss

    return (args[:1], {**kwargs, "closure": run_closure}) if len(args) <= 2 else None


def _is_pytorchs(optimizer: optim.Optimizer) -> bool:
    return type(optimizer).step.__module__.startswith("torch.optim.")


@interrupts.uninterrupted
def _begin(optimizer: optim.Optimizer) -> None:
    _end()
    block = failures.latest()
    if block is None or (state := block.state()) is None or block.recorder.is_broken:
        return
    recorder, device = block.recorder, block.device.torch_device
    # An unmarked step is only open now if it has a graph left, and the update is no part of it.
    is_in_block = modes.active() is recorder and recorder.in_block and not recorder.after_backward
    if not (is_in_block or block.is_attached()) or block.device.is_capturing_now():
        return
    with C.DisableTorchFunction():
        new_state = _new_state_bytes(optimizer, device)
        room = _room(optimizer, block.device, new_state)
        sizes = (new_state, *room, *_offloaded_bytes(optimizer))
    _thread.update.callback(failures.tell_of_offloading, state)
    _thread.update.callback(_native.offload.end_update)
    list_bytes = recorder.begin_update(state, block.device.meter()()[0], sizes, is_in_block)
    # Another optimizer might take a sum over each of its lists.
    if _is_pytorchs(optimizer) and list_bytes is not None:
        _thread.list_bytes = list_bytes
        _thread.update.callback(setattr, _thread, "list_bytes", None)
        _thread.update.enter_context(patches.installed(table.SHORT_LISTS))


@interrupts.uninterrupted
def _end() -> None:
    _thread.update.close()


def _new_state_bytes(optimizer: optim.Optimizer, device: torch.device) -> int:
    """A lower bound, which is 0 for an optimizer that is not PyTorch's own."""
    return sum(
        copies * weight.nbytes
        for group in optimizer.param_groups
        if (copies := census.copies_per_weight(optimizer, group))
        for weight in group["params"]
        if not optimizer.state.get(weight) and _is_updated_on(weight, device)
    )


def _room(optimizer: optim.Optimizer, device: devices.Device, new_state: int) -> tuple[int, int]:
    """The temporaries of its largest weight, if it is PyTorch's own, and the free bytes."""
    is_offloading = _native.offload.is_in_use()
    # Asking the device takes time, and such an update is like the last.
    if not (new_state or is_offloading):
        return 0, 0
    groups = optimizer.param_groups if _is_pytorchs(optimizer) else []
    sizes = [
        _temporaries_per_weight(optimizer, group) * weight.nbytes
        for group in groups
        for weight in group["params"]
        if _is_updated_on(weight, device.torch_device)
    ]
    free = device.free_bytes() - (device.fragmented_bytes() if is_offloading else 0)
    return max(sizes, default=0), max(free, 0)


def _temporaries_per_weight(optimizer: optim.Optimizer, group: dict[str, Any]) -> int:
    if group.get("fused"):
        return 0
    if isinstance(optimizer, optim.SGD):
        return int(any(group.get(it) for it in ("weight_decay", "nesterov", "maximize")))
    return 2


def _is_updated_on(weight: torch.Tensor, device: torch.device) -> bool:
    is_plain = type(weight) in (torch.nn.Parameter, torch.Tensor) and weight.device == device
    return is_plain and weight.grad is not None and not weight.grad.is_sparse


def _offloaded_bytes(optimizer: optim.Optimizer) -> tuple[int, int]:
    """What it will read off the device, and what it will write there."""
    if not (_native.offload.is_in_use() and census.is_ordinary(optimizer)):
        return 0, 0

    def count(tensors: list[Any]) -> int:
        parts = (it.untyped_storage() for one in tensors for it in heap_scan.plain_parts(one))
        return sum(len(it) for it in parts if _native.offload.is_offloaded(storages.address_of(it)))

    weights = census.weights_of(optimizer)
    written = count([*weights, *census.state_of(optimizer)])
    return written + count([it.grad for it in weights]), written


class _Groups:
    """Stands in for the dictionary of an optimizer's lists. One key may come several times."""

    def __init__(self, groups: dict[Any, tuple[Lists, list[int]]], most: int) -> None:
        self._groups, self._most = groups, most

    def items(self) -> Iterator[tuple[Any, tuple[Lists, list[int]]]]:
        for key, (lists, indices) in self._groups.items():
            sizes = [0 if it is None else it.nbytes for it in lists[0]] if _are_dense(lists) else []
            for start, end in _native.offload.runs_of(sizes, self._most) or [(0, len(lists[0]))]:
                yield key, ([it[start:end] for it in lists], indices[start:end])

    def values(self) -> Iterator[tuple[Lists, list[int]]]:
        return (group for _, group in self.items())


def _are_dense(lists: Lists) -> bool:
    """One odd tensor sends its whole list to other kernels, so such a list has to stay whole."""
    plain = (torch.Tensor, torch.nn.Parameter)
    columns = zip(*filter(None, lists), strict=True)
    return all(
        type(it) in plain
        and it.layout == torch.strided
        and (it.dim() == 0 or it.stride() == column[0].stride())
        and (it.is_contiguous() or it.is_contiguous(memory_format=torch.channels_last))
        for column in columns
        for it in column
        if it is not None
    )


def shortening(group: Callable[..., Any]) -> Callable[..., Any]:
    """A foreach optimizer makes temporaries for a whole list at once. Each weight's update is its
    own, so shorter lists give the same bits."""

    @functools.wraps(group)
    def group_tensors(lists: Lists, *args: Any, **kwargs: Any) -> Any:
        groups, most = group(lists, *args, **kwargs), _thread.list_bytes
        if most is None or torch.compiler.is_compiling():
            return groups
        is_short = sum(it.numel() * it.itemsize for it in lists[0] if it is not None) <= most
        return groups if is_short else _Groups(groups, most)

    return group_tensors
