"""Finds out where an allocator's out-of-memory error came from."""

import contextlib
import functools
import os
import sys
import sysconfig
import traceback
from dataclasses import dataclass
from types import FrameType

import torch

from lowtide._compat import C, interrupts
from lowtide._torch import census, describe, devices

_INSTALLED = tuple(f"{os.sep}{it}-packages{os.sep}" for it in ("site", "dist"))
# The name and number of the autograd node that each CUDA device last refused, if it was one.
_nodes: dict[int, tuple[str, int] | None] = {}


@dataclass
class Refusal:
    """Mirrored by `Refused` in the `lowtide-py` crate."""

    message: str
    lines: list[str]
    node: tuple[str, int] | None
    # The one whose step it came in, with the bytes of the tensors that this had in hand.
    optimizer: torch.optim.Optimizer | None = None
    temporaries: int = 0
    # That step was given a closure, which may run a forward and a backward.
    has_closure: bool = False


def is_unexplained(error: BaseException | None) -> bool:
    """Whether it is an allocator's refusal, still in the allocator's words."""
    is_hosts = type(error) is RuntimeError and "DefaultCPUAllocator: " in str(error)
    is_refusal = is_hosts or devices.Device.is_refusal(error)
    return is_refusal and not hasattr(error, "allocator_message")


def read(error: BaseException | None, device: devices.Device) -> Refusal | None:
    if error is None or not is_unexplained(error):
        return None
    callers = reversed(list(traceback.walk_stack(sys._getframe(1))))
    frames = [*callers, *traceback.walk_tb(error.__traceback__)]
    node = _nodes.pop(device.index, None) if isinstance(device, devices.Cuda) else None
    refusal = Refusal(str(error), _lines(frames), node)
    inside = [frame for frame, _ in frames]
    if steps := [index for index, frame in enumerate(inside) if _is_optimizer_step(frame)]:
        _read_optimizer(refusal, inside[steps[-1] :], device)
    return refusal


def _lines(frames: list[tuple[FrameType, int]]) -> list[str]:
    """The innermost line of the user's own code, and that of the library that it had called."""
    lines: list[str] = []
    for frame, number in reversed(frames):
        path = frame.f_code.co_filename
        is_installed = any(it in path for it in _INSTALLED)
        is_pythons = path.startswith(("<frozen", sysconfig.get_path("stdlib"))) and not is_installed
        if describe.describe_code(frame) != "user" or is_pythons:
            continue
        if not is_installed:
            return [f"{path}:{number}", *lines]
        lines = lines or [f"{path}:{number}"]
    return lines


def _is_optimizer_step(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == "torch.optim.optimizer" and (
        frame.f_code.co_name == "wrapper" and "self" in frame.f_locals
    )


def _read_optimizer(refusal: Refusal, frames: list[FrameType], device: devices.Device) -> None:
    call = frames[0].f_locals
    optimizer = refusal.optimizer = call["self"]
    refusal.has_closure = any(map(callable, (*call["args"][1:], *call["kwargs"].values())))
    # A failure to count must not take the place of the refusal.
    with C.DisableTorchFunction(), contextlib.suppress(Exception):
        counter, weights = census.Counter(device.torch_device), census.weights_of(optimizer)
        counter.add([*weights, *(it.grad for it in weights), *census.state_of(optimizer)])
        refusal.temporaries = sum(counter.add(it.f_locals.values()) for it in frames[1:])


@functools.cache
def watch_nodes() -> None:
    """An error from backward does not say which node raised it, so CUDA's allocator has to."""
    # `cudaMallocAsync` takes no observer.
    with contextlib.suppress(RuntimeError):
        C._cuda_attach_out_of_memory_observer(_note_node)


@interrupts.uninterrupted
def _note_node(index: int, *sizes: int) -> None:
    node = C._current_autograd_node()
    _nodes[index] = node and (node.name().rpartition("::")[2], node._sequence_nr())
