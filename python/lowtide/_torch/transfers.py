"""Copies between a device and the memory that its tensors are offloaded to."""

import contextlib
import functools

import torch

from lowtide import _native
from lowtide._compat import C
from lowtide._torch import movable, storages


def _on_its_side(storage: torch.UntypedStorage) -> torch.Tensor:
    """The bytes of a storage. Pinned ones are the CPU's, so that a copy knows its direction."""
    address = storages.address_of(storage)
    if storage.device.type == "cuda" and _native.offload.is_offloaded(address):
        storage = C._construct_storage_from_data_pointer(address, torch.device("cpu"), len(storage))
    return storages.as_bytes(storage)


def allocate(size: int, device: torch.device | str) -> torch.UntypedStorage | None:
    """A storage in the device's own memory, unless that has no room."""
    with contextlib.suppress(torch.OutOfMemoryError):
        storage = torch.UntypedStorage(size, device=device)
        if not _native.offload.is_offloaded(storages.address_of(storage)):
            return storage
    return None


def copy(target: torch.UntypedStorage, source: torch.UntypedStorage) -> None:
    """On the current stream. The host waits only for memory that is not pinned."""
    is_pinned = target.device == source.device
    _on_its_side(target).copy_(_on_its_side(source), non_blocking=is_pinned)


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


@functools.cache
def _lane(device: torch.device, is_outward: bool) -> torch.cuda.Stream:
    """One lasting stream for each direction, since each new one would get a pool of its own."""
    return torch.cuda.Stream(device)


class Transfer:
    """A copy to or from pinned memory, beside the kernels. It comes after those queued so far."""

    def __init__(self, target: torch.UntypedStorage, source: torch.UntypedStorage) -> None:
        is_outward = _native.offload.is_offloaded(storages.address_of(target))
        self._on_device = storages.as_bytes(source if is_outward else target)
        self._origin = torch.cuda.current_stream(target.device)
        self._lane = _lane(target.device, is_outward)
        self.stream_id = self._lane.stream_id
        self._lane.wait_stream(self._origin)
        with torch.cuda.stream(self._lane):
            copy(target, source)
        self._arrival = self._lane.record_event()
        self._waiting: set[int] = set()

    def extend(self) -> None:
        """What has been queued on its lane since is part of it."""
        self._arrival = self._lane.record_event()

    def finish(self) -> None:
        """Has the current stream wait, and with it whoever gets the device's memory next."""
        current = torch.cuda.current_stream(self._origin.device)
        for stream in (self._origin, current):
            if stream.stream_id not in self._waiting:
                self._waiting.add(stream.stream_id)
                stream.wait_event(self._arrival)
                self._on_device.record_stream(stream)


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and bool(C._cuda_isCurrentStreamCapturing())


def _is_safe_point(device: torch.device) -> bool:
    """The forward of a custom Function may have taken an address, and be about to launch on it.

    In backward, lowtide is only asked as a node begins, when that fetches its saved tensors.
    """
    is_in_function = not (C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    return not (is_in_function or (device.type == "cuda" and _is_capturing()))


class Bindings:
    """Mirrored by `offload::Bindings` in the `lowtide-py` crate."""

    def __init__(self) -> None:
        self.over = C._construct_storage_from_data_pointer
        self.allocate, self.copy, self.start = allocate, copy, Transfer
        self.synchronize, self.after_moves = synchronize, storages.bring_keys_back
        self.find_movable, self.movable_gradient = movable.find, movable.finished_gradient
        self.live_nodes, self.find_saved = movable.live_nodes, movable.find_saved
        self.is_safe_point, self.is_capturing = _is_safe_point, _is_capturing
