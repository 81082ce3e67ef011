"""Connects a profiler to PyTorch's allocators, and takes it off again."""

import contextlib
import pickle
import textwrap
from typing import Any

import torch

from lowtide import _native
from lowtide._compat import C, fallback, interrupts, may_hook, patches, table
from lowtide._profile import fallback_mode, probes
from lowtide._torch import devices, dynamo, heap_scan, modes, storages

# Those of the open profiles.
_profilers: list[_native.profile.Profiler] = []


def _locate(tensor: torch.Tensor) -> tuple[str, int]:
    return str(tensor.device), storages.address_of(tensor.untyped_storage())


def naming_state(hooks: Any) -> patches.WithHook:
    return patches.WithHook(hooks, _after_update)


def _after_update(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if not torch.compiler.is_compiling():
        for profiler in list(_profilers):
            profiler.inspect(optimizer)


class Tap:
    """One open profile."""

    def __init__(self) -> None:
        fallback.require(table.PROFILE)
        self._notes: list[str] = []
        self._owns_history = False
        self._is_open = True
        own = (dynamo, interrupts, modes, fallback_mode, patches, probes)
        dynamo.hide(__name__, *(module.__name__ for module in own))
        is_hooked = _hook_allocators()
        heap_scan.count_all()
        self._profiler = _native.profile.Profiler(probes.Probes(_locate))
        with contextlib.ExitStack() as stack:
            stack.callback(self._profiler.close)
            stack.callback(self._stop_history)
            if is_hooked:
                self._open_cuda()
            else:
                self._notes.append(fallback_mode.NOTE)
                stack.enter_context(fallback_mode.watching(self._profiler))
            self._name_all()
            stack.enter_context(patches.installed(table.PROFILE))
            _profilers.append(self._profiler)
            stack.callback(_profilers.remove, self._profiler)
            self._undo = stack.pop_all()

    def recording(self, error: BaseException | None = None) -> _native.profile.Recording:
        """The history so far, which `error` has ended."""
        self._name_all()
        notes = list(self._notes)
        if has_raised := error is not None and not isinstance(error, SystemExit):
            cause = next(iter(str(error).splitlines()), "")
            notes.append(
                f"The run ended with {type(error).__name__}: {textwrap.shorten(cause, 300)}"
            )
        snapshot = pickle.dumps(torch.cuda.memory._snapshot()) if self._owns_history else None
        return self._profiler.recording(snapshot, notes, has_raised)

    def close(self) -> None:
        self._undo.close()

    def _name_all(self) -> None:
        for holder in probes.holders():
            self._profiler.inspect(holder)

    def _open_cuda(self) -> None:
        if not torch.cuda.is_initialized():
            # Starting CUDA here would fix its settings before the script has made them.
            if torch.backends.cuda.is_built():
                torch.cuda._lazy_call(self._start_history)
            return
        self._start_history()
        if torch.cuda.get_allocator_backend() != "native":
            return
        segments = torch.cuda.memory_snapshot()
        for index in sorted({segment["device"] for segment in segments}):
            blocks = [
                (block["address"], block["size"])
                for segment in segments
                for block in segment["blocks"]
                if segment["device"] == index and block["state"] == "active_allocated"
            ]
            self._profiler.open(f"cuda:{index}", blocks, torch.cuda.memory_reserved(index))

    def _start_history(self) -> None:
        if not self._is_open:
            return
        if torch.cuda.get_allocator_backend() != "native":
            self._notes.append("CUDA memory is not shown: only the native allocator reports it.")
        elif C._cuda_isHistoryEnabled():
            self._notes.append("PyTorch's CUDA history was in use, so segments are not shown.")
        else:
            most = _native.profile.HISTORY_EVENTS
            torch.cuda.memory._record_memory_history(
                context=None, stacks="python", max_entries=most, clear_history=True
            )
            self._owns_history = True

    def _stop_history(self) -> None:
        self._is_open = False
        if self._owns_history:
            torch.cuda.memory._record_memory_history(None, clear_history=True)


def _hook_allocators() -> bool:
    """Whether every allocation, and the op that makes it, can be seen."""
    cpu = devices.require("cpu")
    cpu.meter()
    if not may_hook() or cpu.counting != "exact" or not _native.profile.hook_ops():
        return False
    with contextlib.suppress(OSError):  # This build has no CUDA.
        _native.hook_cuda(0, torch.cuda.memory_allocated(0) if torch.cuda.is_initialized() else 0)
    return True
