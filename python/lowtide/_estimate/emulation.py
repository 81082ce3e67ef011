"""Runs a function on the meta device, and tells the emulator of each op."""

import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.fx.experimental._config

from lowtide import _native
from lowtide._compat import C, fallback, interrupts, patches, table
from lowtide._engine import session
from lowtide._estimate import kernels, threads, trainers
from lowtide._profile import probes
from lowtide._torch import bindings, modes

aten = torch.ops.aten
_HELP = (
    "help: this ran inside lowtide.estimate, where tensors have no data. Put everything on the "
    "device that the function is given, and use fixed sizes where a size depends on values."
)
_MOST_LINES_NAMED = 3
_CONTIGUOUS_RESULTS = {
    it.default
    for it in (aten.huber_loss_backward, aten.mse_loss_backward, aten.smooth_l1_loss_backward)
}
_RESIZED_RESULTS = {aten.im2col.default, aten.col2im.default}


class _Emulation(modes.Mode):
    def __init__(self, emulator: _native.profile.Emulator, libraries: tuple[str, ...]) -> None:
        super().__init__()
        self._emulator, self._libraries = emulator, libraries
        self._reading_lines: dict[str, None] = {}
        self.thread = threading.get_ident()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if probes.has_handler(types):
            return NotImplemented
        kwargs = kwargs or {}
        if self._emulator.is_over:
            return func(*args, **kwargs)
        if torch.is_inference_mode_enabled() and _is_composite(func):
            # Autograd, which is off, would have taken it apart.
            with self, C._SetExcludeDispatchKeyGuard(kernels.KEY, False):
                return func._op_dk(C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        result = self._read(func, args, kwargs)
        if result is None:
            result = _laid_out(func, args, func(*args, **kwargs))
        if isinstance(result, torch.Tensor) and result.device.type not in ("cpu", "meta"):
            self._emulator.doubt(
                f"Tensors on {result.device} are not counted: use the device that the function "
                "is given."
            )
        if (
            func is aten.convolution.default
            and args[0].is_meta
            and not torch.backends.cudnn.enabled
        ):
            self._emulator.doubt(
                "Without cuDNN, a convolution unfolds its input, which is not counted."
            )
        place = self._place()
        with C.DisableTorchFunction():
            is_counted = self._emulator.op(func, args, kwargs, result, place)
        if is_counted and threading.get_ident() != self.thread:
            if fronts := kernels.current():
                fronts.is_involved = True
            self._emulator.doubt(
                "Other threads' work was counted in the order in which it ran here, but more of it "
                "may overlap in a real run."
            )
        return result

    def _place(self) -> tuple[int | None, bool, bool, bool]:
        """Mirrors `Place` in the `lowtide-py` crate."""
        is_keeping = may_tile = False
        if hooked := modes.hooked_recorder():
            self._emulator.note_recomputing()
            is_keeping, may_tile = hooked.scope()
        is_managed = session.is_in_block()
        is_kept = is_keeping or not C._is_fwd_grad_enabled()
        if (node := C._current_autograd_node()) is None:
            return None, is_managed, is_kept, may_tile
        # A backward that builds a graph makes its logits whole.
        return node._sequence_nr(), is_managed, is_kept, is_managed and not torch.is_grad_enabled()

    def _read(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The result of an op that brings values to the host, which are taken to be zeros."""
        result: Any
        if func is aten._local_scalar_dense.default and args[0].is_meta:
            result = torch.zeros((), dtype=args[0].dtype, device="cpu").item()
        elif func in (aten.equal.default, aten.allclose.default) and args[0].is_meta:
            result = args[0].shape == args[1].shape
        elif func is aten.copy_.default and args[1].is_meta and not args[0].is_meta:
            result = args[0].zero_()
        elif func is aten._to_copy.default and args[0].is_meta and _is_host(kwargs.get("device")):
            result = torch.zeros_like(args[0], dtype=kwargs.get("dtype"), device="cpu")
        else:
            return None
        source = args[1] if func is aten.copy_.default else args[0]
        if not (source.is_floating_point() or source.dtype is torch.bool):
            self._emulator.note_integers_read()
        frame: Any = sys._getframe()
        while frame.f_back and frame.f_code.co_filename.startswith(self._libraries):
            frame = frame.f_back
        self._reading_lines[f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"] = None
        return result

    def assumptions(self) -> Iterator[str]:
        if lines := list(self._reading_lines):
            more = " and elsewhere" if len(lines) > _MOST_LINES_NAMED else ""
            yield (
                f"The code reads values ({', '.join(lines[:_MOST_LINES_NAMED])}{more}). Each was "
                "taken to be 0 or False, so a real run may take other branches."
            )


@functools.cache
def _is_composite(op: Any) -> bool:
    is_registered = isinstance(op, torch._ops.OpOverload) and C._dispatch_has_kernel(op.name())
    key = C.DispatchKey.CompositeImplicitAutograd
    return is_registered and bool(C._dispatch_has_kernel_for_dispatch_key(op.name(), key))


def _laid_out(func: Any, args: Any, result: Any) -> Any:
    """Where a meta kernel gives other strides than CUDA's, it would hide a later copy."""
    if func in _CONTIGUOUS_RESULTS and result.is_meta:
        return result.contiguous()
    # CUDA's result starts out as large as the input, and keeps that storage.
    if func in _RESIZED_RESULTS and result.is_meta and result.nbytes < args[0].nbytes:
        return result.new_empty(args[0].numel()).resize_(result.shape)
    # An expanded operand, such as a sum's gradient, has no say in the layout.
    if func is aten.mul.Tensor and result.is_meta and isinstance(other := args[1], torch.Tensor):
        is_expanded = (
            isinstance(args[0], torch.Tensor)
            and args[0].layout is torch.strided
            and not any(args[0].stride())
        )
        if is_expanded and other.is_meta and other.shape == result.shape:
            return torch.empty_like(other, dtype=result.dtype)
    return result


def _is_host(device: torch.device | None) -> bool:
    return device is not None and device.type == "cpu"


def _locate(tensor: torch.Tensor) -> tuple[str, int]:
    return ("cuda:0", id(tensor.untyped_storage())) if tensor.is_meta else ("", 0)


def run(function: Callable[[torch.device], object], capacity: str, gpu: str) -> Any:
    """Calls `function`, and returns the emulator's findings."""
    fallback.require(table.ESTIMATE, bindings.bind())
    asking = probes.Probes(_locate)
    major, minor = (int(part) for part in torch.__version__.split(".")[:2])
    caches = os.environ.get("TORCH_CUBLAS_WORKSPACE_CACHE") == "1"
    emulator = _native.profile.Emulator(asking, capacity, gpu, (major, minor), caches)
    mode = _Emulation(emulator, (asking.torch_folder, asking.own_folder))
    followers = threads.Followers(functools.partial(_emulating, mode, emulator))
    try:
        with followers.following(), patches.installed(table.ESTIMATE), trainers.pretending():
            function(torch.device("meta"))
    except Exception as error:
        error.add_note("\n".join([*mode.assumptions(), _HELP]))
        raise
    finally:
        emulator.end()
    if followers.has_unfinished_work:
        emulator.doubt("Work in another thread had not ended when the function returned.")
    if followers.has_missed_work:
        emulator.doubt(
            "A thread that was already running did some of the work, which is not counted."
        )
    return emulator.finish(list(mode.assumptions()))


@interrupts.contextmanager
def _emulating(mode: _Emulation, emulator: _native.profile.Emulator) -> Iterator[None]:
    """Sets one thread up."""
    config: Any = torch.fx.experimental._config
    with (
        kernels.Kernels(emulator, threading.get_ident() == mode.thread).in_use(),
        config.patch(meta_nonzero_assume_all_nonzero=True),
        mode,
    ):
        yield
